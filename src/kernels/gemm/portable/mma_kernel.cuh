// The grouped GEMM for any GPU from sm_80 on, on mma.sync and cp.async. Its only barrier is the block's own.
#pragma once

#include "core/device_errors.hpp"
#include "kernels/gemm/portable/epilogue.cuh"
#include "kernels/gemm/portable/expanding_mainloop.cuh"
#include "kernels/gemm/portable/fused_epilogue.cuh"
#include "kernels/gemm/portable/mainloop.cuh"
#include "kernels/gemm/portable/tiles.cuh"

namespace raggedmm::portable {

template <class Config, bool kIsLeftFp8, bool kIsKMajor>
RAGGEDMM_DEVICE void multiply_either_codes(const Params& params, const Tile& tile, Sums<Config>& sums) {
  has_nibbles(params.problem.right_format)
      ? multiply_codes<Config, kIsLeftFp8, true, kIsKMajor>(params, tile, sums)
      : multiply_codes<Config, kIsLeftFp8, false, kIsKMajor>(params, tile, sums);
}

template <class Config, bool kRaggedDepth>
RAGGEDMM_DEVICE void multiply_any(const Params& params, const Tile& tile, Sums<Config>& sums) {
  const Problem& problem = params.problem;
  if constexpr (kRaggedDepth && Config::kExpands) {
    if (has_byte_scales(problem.left_format) && !tile.has_padded_depth())
      isa::atomic_or(params.error_word, kUnpaddedGroups);
    const int32_t leading = tile.first_k % kFp8Block;
    Tile from_block = tile;
    from_block.first_k -= leading;
    from_block.depth += leading;
    multiply_codes<Config, true, false>(params, from_block, sums, from_block.first_k, leading);
  } else if constexpr (kRaggedDepth) {
    multiply<Config, false, false>(problem, tile, sums);
  } else if constexpr (Config::kExpands && Config::kDType == DType::kFloat16) {
    params.is_right_k_major ? multiply_codes<Config, false, true>(params, tile, sums)
                            : multiply_codes<Config, false, true, false>(params, tile, sums);
  } else if constexpr (Config::kExpands) {
    if (problem.left_format != Format::kNone)
      return multiply_either_codes<Config, true, true>(params, tile, sums);
    if (!params.is_right_k_major) return multiply_either_codes<Config, false, false>(params, tile, sums);
    multiply_either_codes<Config, false, true>(params, tile, sums);
  } else if (!Config::kTakesAnyLayout || params.is_left_k_major) {
    params.is_right_k_major ? multiply<Config, true, true>(problem, tile, sums)
                            : multiply<Config, true, false>(problem, tile, sums);
  } else if constexpr (Config::kTakesAnyLayout) {
    params.is_right_k_major ? multiply<Config, false, true>(problem, tile, sums)
                            : multiply<Config, false, false>(problem, tile, sums);
  }
}

template <class Config, bool kRaggedDepth>
RAGGEDMM_DEVICE void compute_tiles(const Params& params) {
  for_each_tile<kRaggedDepth>(params, [&](const Tile& tile) {
    Sums<Config> sums;
    if (tile.depth > 0) multiply_any<Config, kRaggedDepth>(params, tile, sums);
    if constexpr (Config::kFusion == Fusion::kNone) {
      store(params.problem, tile, sums);
    } else {
      finish_fused(params, tile, sums);
    }
  });
}

template <class Config>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    mma_kernel(const __grid_constant__ isa::KernelParameter<Params> params) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  if constexpr (Config::kTakesRaggedDepth) {
    if (params.problem.shape.split == Split::kDepth) return compute_tiles<Config, true>(params);
  }
  compute_tiles<Config, false>(params);
}

}  // namespace raggedmm::portable
