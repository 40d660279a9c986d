// What the host sends to the workspace ahead of a GEMM kernel: the tile counter's zero, then the tables of
// any lists, then any sizes that were passed by value.
#pragma once

#include <cstddef>
#include <span>

#include "core/request.hpp"

namespace raggedmm::plan {

size_t launch_header_bytes(const Request& request);

// Fills `bytes`, which will be sent to `destination`, and points the request at what lies there.
void pack_launch_header(std::span<std::byte> bytes, std::byte* destination, Request& request);

}  // namespace raggedmm::plan
