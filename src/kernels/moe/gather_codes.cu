// Gathering tokens that come quantized, for products that cannot.
#include "core/quantized.hpp"
#include "kernels/moe/pairs.cuh"

namespace raggedmm::moe {
namespace {

struct alignas(kVectorBytes) Bytes {
  uint32_t words[kVectorBytes / 4];
};

RAGGEDMM_DEVICE void copy_row(const GatherCodesStep::Part& part, int32_t token, int32_t row) {
  const int32_t size = part.element_bytes;
  const auto* from = static_cast<const uint8_t*>(part.tokens.data) + token * part.tokens.row_stride * size;
  auto* to = static_cast<uint8_t*>(part.rows.data) + row * part.rows.row_stride * size;
  const int32_t bytes = part.columns * size;
  const bool is_aligned =
      (reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to)) % kVectorBytes == 0;
  const int32_t vectors = is_aligned && part.tokens.column_stride == 1 ? bytes / kVectorBytes : 0;
#pragma unroll 4
  for (int32_t i = isa::lane_index(); i < vectors; i += isa::kWarpSize)
    reinterpret_cast<Bytes*>(to)[i] = reinterpret_cast<const Bytes*>(from)[i];
  for (int32_t i = vectors * kVectorBytes + isa::lane_index(); i < bytes; i += isa::kWarpSize)
    to[i] = from[i / size * part.tokens.column_stride * size + i % size];
}

__global__ void __launch_bounds__(kMostThreads)
    gather_codes(const __grid_constant__ isa::KernelParameter<GatherCodesStep> step) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  const Routing& routing = step.routing;
  device::for_each_item(routing.tokens, routing.top_k, [&](int32_t token, int32_t slot) {
    const int32_t row = routing.row_of_pair[token * routing.top_k + slot];
    if (!routing.has(row)) return;
    for (const GatherCodesStep::Part& part : step.parts) copy_row(part, token, row);
  });
}

}  // namespace

const void* gather_codes_kernel() { return reinterpret_cast<const void*>(&gather_codes); }

}  // namespace raggedmm::moe
