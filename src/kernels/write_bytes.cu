#include "kernels/write_bytes.hpp"

#include "kernels/isa/memory.cuh"

namespace raggedmm::portable {
namespace {

struct alignas(kPieceBytes) Piece {
  uint32_t words[kPieceBytes / 4];
};

template <int kCapacity>
__global__ void write_bytes(const __grid_constant__ isa::KernelParameter<BytesParams<kCapacity>> params) {
  isa::let_next_kernel_launch();
  const int first = (isa::block_index() * kWriteBytesThreads + isa::thread_index()) * kPieceBytes;
  Piece piece{};
  if (first < params.end) piece = *reinterpret_cast<const Piece*>(isa::as_plain_memory(params.bytes) + first);
  isa::wait_for_previous_kernel();
  if (first >= params.begin && first + kPieceBytes <= params.end) {
    *reinterpret_cast<Piece*>(params.base + first) = piece;
    return;
  }
#pragma unroll
  for (int i = 0; i < kPieceBytes; ++i) {
    if (first + i >= params.begin && first + i < params.end)
      params.base[first + i] = piece.words[i / 4] >> i % 4 * 8;
  }
}

}  // namespace

template <int kCapacity>
const void* write_bytes_kernel() {
  return reinterpret_cast<const void*>(&write_bytes<kCapacity>);
}

template const void* write_bytes_kernel<kTinyCapacity>();
template const void* write_bytes_kernel<kSmallCapacity>();
template const void* write_bytes_kernel<kMediumCapacity>();
template const void* write_bytes_kernel<kLargeCapacity>();

}  // namespace raggedmm::portable
