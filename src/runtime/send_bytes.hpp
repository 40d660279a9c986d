// Host bytes to device memory, in kernel arguments.
#pragma once

#include <cstddef>
#include <span>

#include "runtime/launcher.hpp"

namespace raggedmm::runtime {

// The destination may have any alignment.
void send_bytes(void* destination, std::span<const std::byte> bytes, const Launcher& launcher);

}  // namespace raggedmm::runtime
