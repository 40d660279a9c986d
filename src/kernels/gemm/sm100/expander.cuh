// The expanders: a warpgroup for each strip, which fills its part of the stages from quantized weights, as
// the portable kernel does. A thread expands the codes that it has copied itself, so none waits for another.
#pragma once

#include <cstdint>

#include "kernels/gemm/pipeline/loader.cuh"
#include "kernels/gemm/portable/code_loader.cuh"
#include "kernels/gemm/sm100/config.cuh"

namespace raggedmm::sm100 {

template <class Config>
class Expander {
 public:
  RAGGEDMM_DEVICE Expander(const Params& params, Config::Shared& shared, int index)
      : params_(params), shared_(shared), ring_(shared.ring, 1 + index), strip_(index / 4) {}

  RAGGEDMM_DEVICE void load(const Tile& tile) {
    if (tile.depth == 0) return;
    if (Config::kDType == DType::kFloat16 || has_nibbles(params_.problem.right_format)) {
      expand<true>(tile);
    } else if constexpr (Config::kDType == DType::kBFloat16) {
      expand<false>(tile);
    }
    pass_low_rank_stages<Config>(params_, tile, ring_);
  }

 private:
  static constexpr bool kIsKMajor = Config::kRight == Major::kK;
  static constexpr int kAhead = (Config::kCodeStages - 1) * kBlockDepth;

  [[nodiscard]] RAGGEDMM_DEVICE uint8_t* codes_at(uint32_t k) const {
    return shared_.codes[strip_][k / kBlockDepth % Config::kCodeStages];
  }

  template <bool kHasNibbles>
  RAGGEDMM_DEVICE void expand(const Tile& tile) {
    const Problem& problem = params_.problem;
    const int32_t first = Config::strip_column(problem, tile, strip_);
    const Matrix& weights = Config::is_up(problem, strip_) ? problem.up : problem.right;
    const portable::CodeLoader<Config::kDType, kStripColumns, kHasNibbles, kIsKMajor> codes(
        portable::Source::codes(weights, tile, first, kHasNibbles, kIsKMajor),
        scales_of_strip<Config>(params_, strip_), tile.group, first);
    const auto fetch = [&](int32_t k) {
      if (k < tile.depth) codes.load(isa::shared_address(codes_at(k)), k, tile.depth);
      isa::commit_thread_copies();
    };
#pragma unroll 1
    for (int32_t k = 0; k < kAhead; k += kBlockDepth) fetch(k);
#pragma unroll 1
    for (int32_t k = 0; k < tile.depth; k += kBlockDepth) {
      fetch(k + kAhead);
      isa::wait_for_thread_copies_but<Config::kCodeStages - 1>();
      isa::sync_warp();
      const auto stage = ring_.acquire(Config::stage_bytes(tile.rows));
      uint8_t* strip = shared_.pool + stage.offset + strip_ * Config::kStripBytes;
      codes.template expand<kHasNibbles>(codes_at(k), strip, k, tile.depth);
      isa::fence_shared_for_async();
      isa::arrive(stage.full);
    }
  }

  const Params& params_;
  Config::Shared& shared_;
  Config::Ring::Producer ring_;
  int strip_;
};

}  // namespace raggedmm::sm100
