// Host bytes to device memory at any alignment, in kernel arguments.
#include <algorithm>
#include <cstdint>
#include <cstring>

#include "backends/gpu/steps.hpp"
#include "core/host_device.hpp"
#include "kernels/write_bytes.hpp"

namespace raggedmm::gpu {
namespace {

using namespace portable;

// Sends as many bytes as fit in one launch, and returns how many that was.
template <int kCapacity>
size_t send_some(uint8_t* destination, size_t misalignment, std::span<const std::byte> bytes,
                 const Launcher& launcher) {
  constexpr size_t kBlockBytes = size_t{kWriteBytesThreads} * kPieceBytes;
  const size_t room = std::min<size_t>(kCapacity, launcher.allowed_blocks(kMaxBlocks) * kBlockBytes);
  const size_t count = std::min(bytes.size(), room - misalignment);
  BytesParams<kCapacity> params{destination - misalignment,
                                static_cast<int32_t>(misalignment),
                                static_cast<int32_t>(misalignment + count),
                                {}};
  std::memcpy(params.bytes + misalignment, bytes.data(), count);
  launcher.launch({"write_bytes", write_bytes_kernel<kCapacity>(), kWriteBytesThreads},
                  ceil_div(params.end, kWriteBytesThreads * kPieceBytes), &params);
  return count;
}

using Sender = size_t (*)(uint8_t*, size_t, std::span<const std::byte>, const Launcher&);

Sender sender_for(size_t bytes) {
  if (bytes <= kTinyCapacity) return &send_some<kTinyCapacity>;
  if (bytes <= kSmallCapacity) return &send_some<kSmallCapacity>;
  return bytes <= kMediumCapacity ? &send_some<kMediumCapacity> : &send_some<kLargeCapacity>;
}

}  // namespace

void enqueue(const LoadStep& step, const Launcher& launcher) {
  std::span<const std::byte> bytes = step.bytes;
  for (auto* to = static_cast<uint8_t*>(step.destination); !bytes.empty();) {
    const size_t misalignment = reinterpret_cast<uintptr_t>(to) % kPieceBytes;
    const Sender send = sender_for(misalignment + bytes.size());
    const size_t sent = send(to, misalignment, bytes, launcher);
    to += sent;
    bytes = bytes.subspan(sent);
  }
}

}  // namespace raggedmm::gpu
