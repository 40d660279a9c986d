// The greatest value in a block of threads.
#pragma once

#include "kernels/device/scan.cuh"
#include "kernels/isa/memory.cuh"
#include "kernels/quantize/kernels.hpp"

namespace raggedmm::quantized {

using WarpMaxima = float[kWarps];

// Or NaN, if there is one. For the whole block, which may call it again at once.
RAGGEDMM_DEVICE float largest_over_block(float value, WarpMaxima& of_warp = isa::shared_storage<WarpMaxima>(),
                                         int warps = isa::block_size() / isa::kWarpSize) {
  value = device::largest_over_lanes<isa::kWarpSize>(value);
  isa::sync_block();
  if (isa::lane_index() == 0) of_warp[isa::thread_index() / isa::kWarpSize] = value;
  isa::sync_block();
  for (int warp = 0; warp < warps; ++warp) value = isa::max_or_nan(value, of_warp[warp]);
  return value;
}

}  // namespace raggedmm::quantized
