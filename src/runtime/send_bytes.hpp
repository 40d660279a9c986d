// Host bytes to device memory, in kernel arguments.
#pragma once

#include <cstddef>
#include <span>

namespace raggedmm::runtime {

// The destination's device must be current. It may have any alignment.
void send_bytes(void* destination, std::span<const std::byte> bytes, void* stream);

}  // namespace raggedmm::runtime
