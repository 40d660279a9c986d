// The mainloop for 16-bit rows and quantized weights. The strip is the MMA's A, the one operand that can come
// from registers, so the weights are never 16-bit in any memory. Each panel's weights are expanded during the
// last one's MMAs.
#pragma once

#include <cstdint>

#include "kernels/gemm/sm90/expanders.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"

namespace raggedmm::sm90 {

template <class Config, class Expander>
class ExpandingMainloop {
 public:
  RAGGEDMM_DEVICE ExpandingMainloop(const Params& params, Config::Shared& shared,
                                    Config::Ring::Consumer& ring, int warpgroup)
      : params_(params),
        ring_(ring),
        scales_(params, shared, warpgroup),
        warpgroup_(warpgroup),
        strip_(shared.pool + warpgroup * Config::kStripBytes),
        rows_(isa::shared_address(shared.pool) + Config::kLeftOffset) {}

  template <int kCount, class Meanwhile>
  RAGGEDMM_DEVICE void multiply(const Tile& tile, float (&sums)[kCount], const Meanwhile& meanwhile) {
    if (tile.depth == 0) return;
    // NVFP4's, which are loaded now to hide their latency.
    const float left_global =
        Expander::kMissingBits > 0 && !Config::kExpandsAcross ? params_.scales.left.of_group(tile.group) : 1;
    const float right_global =
        Expander::kMissingBits > 0 ? scales_of_strip<Config>(params_, warpgroup_).of_group(tile.group) : 1;
    const uint32_t stage_bytes = Config::bytes_with_scales(params_, tile.rows);
    const uint32_t panel_bytes = Config::panel_bytes(tile.rows);
    scales_.begin_tile(tile, Config::strip_column(params_.problem, tile, warpgroup_));

    float product[kCount] = {};
    float (&target)[kCount] = Expander::kScalesSums ? product : sums;
    int32_t stages_left = Config::block_count(tile);
    isa::pin(target);
#pragma unroll 1
    do {
      const uint32_t stage = ring_.wait(stage_bytes);
      Expander expander(strip_ + stage, scales_);
      start_stage(target, expander, stage, panel_bytes);
      meanwhile(--stages_left == 0);
      // With MMAs in flight round the loop, ptxas would keep every height's fragments alive at once.
      isa::wgmma_wait<0>();
      isa::pin(target);
      ring_.template release<0>();
      if constexpr (Expander::kScalesSums) {
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          sums[i] = isa::multiply_add(product[i], expander.scale_of_sum(i), sums[i]);
      }
    } while (stages_left > 0);
    scales_.end_tile();
    if constexpr (Expander::kMissingBits > 0) {
#pragma unroll
      for (float& sum : sums) sum *= left_global * right_global * (1 << Expander::kMissingBits);
    }
  }

  template <class Meanwhile>
  RAGGEDMM_DEVICE void skip(const Tile& tile, const Meanwhile& meanwhile) {
    if (tile.depth == 0) return;
    scales_.begin_tile(tile, 0);
    skip_stages<Config>(tile, Config::bytes_with_scales(params_, tile.rows), ring_, [&](bool is_last) {
      uint32_t lines[Expander::kLinesInStage][2];
      scales_.next(lines);
      meanwhile(is_last);
    });
    scales_.end_tile();
  }

 private:
  template <int kCount>
  RAGGEDMM_DEVICE void start_stage(float (&sums)[kCount], Expander& expander, uint32_t offset,
                                   uint32_t panel_bytes) const {
#pragma unroll
    for (int panel = 0; panel < Config::kLeftPanels; ++panel, offset += panel_bytes) {
      if (panel > 1) isa::wgmma_wait<1>();  // which frees the fragments of the last but one
      Fragments fragments;
      expander.expand(panel, fragments);
#pragma unroll
      for (auto& each : fragments.of_step) isa::pin(each);
      isa::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kMmasPerBlock; ++step) {
        if (Expander::kScalesSums && panel == 0 && step == 0) {
          isa::wgmma_from_registers<Config::kDType, false>(sums, fragments.of_step[step],
                                                           rows_.at(offset, step));
        } else {
          isa::wgmma_from_registers<Config::kDType, true>(sums, fragments.of_step[step],
                                                          rows_.at(offset, step));
        }
      }
      isa::wgmma_commit();
    }
  }

  const Params& params_;
  Config::Ring::Consumer& ring_;
  Expander::Scales scales_;
  int warpgroup_;
  const uint8_t* strip_;
  OperandDescriptor<Major::kK> rows_;
};

}  // namespace raggedmm::sm90
