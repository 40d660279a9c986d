// What the host sends to the workspace ahead of a GEMM kernel: the tile counter's zero, then the tables of
// any lists, then any sizes that were passed by value.
#pragma once

#include <cstddef>
#include <span>

#include "core/request.hpp"

namespace raggedmm::runtime {

size_t preamble_bytes(const Request& request);

// Returns the bytes to send to `destination`, valid until this thread's next call, and points `problem` at
// them.
std::span<const std::byte> pack_preamble(const Request& request, std::byte* destination, Problem& problem,
                                         OperandScales& scales);

}  // namespace raggedmm::runtime
