// The scale loader: a warp that brings plain scales, and lays them out as atoms on the way. So a group can
// start at any row, and nothing is swizzled beforehand. Both blocks of a pair need the scales of all the
// tile's rows.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/device_errors.hpp"
#include "kernels/gemm/sm100/config.cuh"
#include "kernels/isa/tma.cuh"

namespace raggedmm::sm100 {

template <class Config>
class ScaleLoader {
 public:
  RAGGEDMM_DEVICE ScaleLoader(const Params& params, Config::Shared& shared)
      : params_(params), ring_(shared.scales) {}

  RAGGEDMM_DEVICE void load(const Tile& tile) {
    if (tile.depth == 0) return;
    if (Config::kRaggedDepth && !tile.has_padded_depth()) isa::atomic_or(params_.error_word, kUnpaddedGroups);
    ring_.template write<1>(Config::block_count(tile) * Config::kLinesInStage, [&](const Share& share) {
#pragma unroll 1
      for (int strip = 0; strip < kStrips; ++strip) {
        const int32_t first = Config::strip_column(params_.problem, tile, strip);
        copy(tile, scales_of_strip<Config>(params_, strip).blocks.of(tile.group),
             first_scale_row<Config>(params_, strip, first),
             std::min(tile.columns - first, int{kStripColumns}), share, strip * kStripColumns);
      }
#pragma unroll 1
      for (int32_t row = 0; row < tile.rows; row += kAtomRows) {
        copy(tile, params_.scales.left.blocks, tile.first_row + row,
             std::min(tile.rows - row, int{kAtomRows}), share, kAtomRows + row);
      }
    });
  }

 private:
  using Ring = Config::ScaleRing;
  using Share = Ring::template Share<1>;

  // Past the reduction's end a scale must be zero, as NaN times a code of zero is NaN.
  static RAGGEDMM_DEVICE void copy(const Tile& tile, const Matrix& scales, int32_t first, int32_t rows,
                                   const Share& share, uint32_t to_row) {
    const int32_t first_k = Config::kRaggedDepth ? tile.first_k : 0;
    const int32_t first_column = (first_k - Config::leading_codes(tile)) / Config::kScaleBlock;
    const auto column = static_cast<int32_t>(first_column + share.line * kAtomColumns);
    const int32_t bytes =
        std::clamp((first_k + tile.depth) / Config::kScaleBlock - column, 0, int{kAtomColumns});
    const auto* from = static_cast<const uint8_t*>(scales.data) +
                       scales.offset(tile.group, first + Share::first_row(), bytes > 0 ? column : 0);
    const uintptr_t all_bits =
        reinterpret_cast<uintptr_t>(scales.data) | scales.group_stride | scales.row_stride;
    if (scales.column_stride == 1 && all_bits % sizeof(uint32_t) == 0) {
      share.copy_rows(to_row, rows, from, scales.row_stride, bytes);
      return;
    }
    // cp.async cannot take these, so they come slowly, byte by byte.
#pragma unroll 4
    for (int32_t row = Share::first_row(); row < rows; row += Share::kRowStep) {
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < kAtomColumns; ++i)
        word |= i < bytes ? uint32_t{from[i * scales.column_stride]} << 8 * i : 0;
      isa::store_shared(share.at + Ring::place_of_row(to_row + row) * sizeof(uint32_t), word);
      from += Share::kRowStep * scales.row_stride;
    }
    isa::fence_block();  // the ring's arrival follows only asynchronous copies
  }

  const Params& params_;
  Ring::Writer ring_;
};

}  // namespace raggedmm::sm100
