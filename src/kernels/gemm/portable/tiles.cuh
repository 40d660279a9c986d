// The portable kernels' schedule: Hopper's tiles, dealt round robin. No block waits for another.
#pragma once

#include <cstdint>

#include "kernels/device/tile_finder.cuh"
#include "kernels/gemm/portable/geometry.hpp"

namespace raggedmm::portable {

// Every warp runs a finder of its own. They read the same sizes, so they find the same tiles.
template <bool kRaggedDepth, class Visitor>
RAGGEDMM_DEVICE void for_each_tile(const Params& params, const Visitor& visit) {
  device::TileFinder<Schedule<kRaggedDepth>> finder(params.problem, params.tile_shape, params.error_word);
  Tile tile;
  for (int32_t number = isa::block_index(); finder.find(number, tile); number += isa::block_count())
    visit(tile);
}

}  // namespace raggedmm::portable
