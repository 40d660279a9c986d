// The scale loader of an FP8 weight gradient. A line has a block's scale for each of the strips' columns, and
// then for each row. If `right` has square blocks, only a strip's first column gets theirs.
#pragma once

#include <cstdint>

#include "kernels/gemm/pipeline/params.hpp"
#include "kernels/gemm/sm90/config.cuh"

namespace raggedmm::sm90 {

template <class Config>
class RaggedScaleLoader {
 public:
  RAGGEDMM_DEVICE RaggedScaleLoader(const Params& params, Config::Shared& shared)
      : params_(params), ring_(shared.scales) {}

  // This warp gets few issue slots, so a line must cost it little more than its copies.
  RAGGEDMM_DEVICE void load(const Tile& tile) {
    if (tile.depth == 0) return;
    const Scales& left = params_.scales.left;
    const Scales& right = params_.scales.right;
    const uint32_t block = static_cast<uint32_t>(tile.first_k) / kFp8Block + isa::lane_index() % kLines;
    Run runs[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (i < kStrips) {
        const int32_t first = Config::strip_column(params_.problem, tile, i);
        const int32_t count = tile.columns - first;
        runs[i] = run_of(right, first, has_square_blocks(right.format) && count > 0 ? 1 : count, block);
      } else {
        const int32_t row = (i - kStrips) * kMmaRows;
        runs[i] = run_of(left, tile.first_row + row, tile.rows - row, block);
      }
    }
    const uint32_t lines = Config::block_count(tile);
    const int64_t left_step = has_square_blocks(left.format) ? 0 : left.blocks.row_stride;
    const int64_t right_step = has_square_blocks(right.format) ? 1 : right.blocks.row_stride;
    left_step == 1 && right_step == 1 ? write(lines, runs, 1, 1) : write(lines, runs, left_step, right_step);
  }

 private:
  using Share = Config::ScaleRing::template Share<1>;
  static constexpr int kLines = Config::ScaleRing::kChunkLines;
  static constexpr int kRuns = kStrips + Config::kWarpgroups;

  // This lane's part of the scales of a strip, or of a warpgroup's rows.
  struct Run {
    const float* from;
    int32_t rows_left;
  };

  static RAGGEDMM_DEVICE constexpr uint32_t place_of(uint32_t row) {
    return Config::ScaleRing::place_of_row(row) * sizeof(float);
  }

  static RAGGEDMM_DEVICE Run run_of(const Scales& scales, uint32_t first, int32_t count, uint32_t block) {
    const uint32_t row = has_square_blocks(scales.format) ? first / kFp8Block : first + Share::first_row();
    return {static_cast<const float*>(scales.blocks.data) + scales.blocks.offset(0, row, block),
            count - static_cast<int32_t>(Share::first_row())};
  }

  // The steps lead from one row's scale to the next one's.
  RAGGEDMM_DEVICE void write(uint32_t lines, Run (&runs)[kRuns], int64_t left_step, int64_t right_step) {
    ring_.template write<1>(lines, [&](const Share& share) {
      const isa::SharedAddress to = share.at + place_of(Share::first_row());
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
#pragma unroll
        for (int row = 0; row < kMmaRows; row += Share::kRowStep) {
          const float* from = runs[i].from + row * (i < kStrips ? right_step : left_step);
          if (row < runs[i].rows_left)
            isa::copy_words<1>(to + place_of(i * kMmaRows + row), from, sizeof(float));
        }
        runs[i].from +=
            kLines * (i < kStrips ? params_.scales.right : params_.scales.left).blocks.column_stride;
      }
    });
  }

  const Params& params_;
  Config::ScaleRing::Writer ring_;
};

}  // namespace raggedmm::sm90
