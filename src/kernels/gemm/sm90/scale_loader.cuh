// The scale loader: a warp that fetches a quantized tile's scales from wherever a checkpoint left them. TMA
// could not: their rows may start at any byte.
//
//   | Method    | A line's rows are     | A word is                            | Two more rows hold   |
//   |-----------|-----------------------|--------------------------------------|----------------------|
//   | FP8       | those of the tile     | a block's FP32 scale                 | the strips' scales   |
//   | expanding | the strips' columns   | that, or four one-byte scales        |                      |
//
// MXFP4 by FP8 has both kinds, and always the further line that skewed rows need.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/gemm/pipeline/params.hpp"
#include "kernels/gemm/sm90/config.cuh"

namespace raggedmm::sm90 {

template <class Config>
RAGGEDMM_DEVICE constexpr int lines_in_stage(Format weights) {
  return Config::kStageDepth / (byte_block_bits(weights) == 4 ? 64 : 128);
}

// How far past a word's start a column's one-byte scales begin.
RAGGEDMM_DEVICE uint32_t skew_of(const Matrix& scales, int32_t group, uint32_t column) {
  return (reinterpret_cast<uintptr_t>(scales.data) + scales.offset(group, column, 0)) % sizeof(uint32_t);
}

template <class Config>
class ScaleLoader {
 public:
  RAGGEDMM_DEVICE ScaleLoader(const Params& params, Config::Shared& shared)
      : params_(params), ring_(shared.scales) {}

  RAGGEDMM_DEVICE void load(const Tile& tile) {
    if (tile.depth == 0) return;
    const uint32_t blocks = Config::block_count(tile);
    if constexpr (Config::kWidensToFp8) {
      const Matrix own = params_.scales.right.blocks.of(tile.group);
      ring_.template write<1>(blocks + 1, [&](const auto& share) {
        copy_columns(tile, own, share);
        if (share.line < blocks) copy_tokens(tile, share, 1);
      });
    } else if constexpr (Config::kExpands) {
      const uint32_t lines =
          blocks * lines_in_stage<Config>(params_.scales.right.format) + (params_.are_scales_skewed ? 1 : 0);
      const Matrix own = params_.scales.right.blocks.of(tile.group);
      const bool has_up_quads = !Config::has_up(params_.problem) ||
                                has_quads(params_.scales.up.blocks.of(tile.group), sizeof(uint8_t));
      write<Config::kMethod == Method::kExpandNibbles>(
          lines, !params_.are_scales_skewed && has_quads(own, sizeof(uint8_t)) && has_up_quads,
          [&](const auto& share) { copy_columns(tile, own, share); });
    } else {
      write<Config::kMethod == Method::kTallFp8>(
          blocks, has_quads(params_.scales.left.blocks, sizeof(float)), [&](const auto& share) {
            const uint32_t words = std::min(blocks - share.line, uint32_t{share.kWords});
            copy_tokens(tile, share, words);
            if (has_square_blocks(params_.scales.right.format)) copy_squares(tile, share, words);
          });
    }
  }

 private:
  static RAGGEDMM_DEVICE bool has_quads(const Matrix& scales, int bytes) {
    return scales.column_stride == 1 &&
           (reinterpret_cast<uintptr_t>(scales.data) | (scales.group_stride | scales.row_stride) * bytes) %
                   16 ==
               0;
  }

  // Copying four words at a time leaves more issue slots to the consumers.
  template <bool kWantsQuads, class Fill>
  RAGGEDMM_DEVICE void write(uint32_t lines, bool has_quads, const Fill& fill) {
    if constexpr (kWantsQuads) {
      if (has_quads) return ring_.template write<4>(lines, fill);
    }
    ring_.template write<1>(lines, fill);
  }

  template <class Share>
  RAGGEDMM_DEVICE void copy_tokens(const Tile& tile, const Share& share, uint32_t words) const {
    const Matrix& scales = params_.scales.left.blocks;
    const float* from = static_cast<const float*>(scales.data) +
                        scales.offset(tile.group, tile.first_row + Share::first_row(), share.line);
    share.copy_rows(Config::kFirstRowScale, tile.rows, reinterpret_cast<const uint8_t*>(from),
                    scales.row_stride * sizeof(float), (Share::kWords == 1 ? 1 : words) * sizeof(float));
  }

  template <class Share>
  RAGGEDMM_DEVICE void copy_squares(const Tile& tile, const Share& share, uint32_t words) const {
    const uint32_t strip = Share::first_row() / Share::kWords;
    const uint32_t word = Share::first_row() % Share::kWords;
    if (strip >= kStrips || word >= words) return;
    const Scales& scales = scales_of_strip<Config>(params_, static_cast<int>(strip));
    const uint32_t column =
        scales.first_row + std::min(Config::strip_column(params_.problem, tile, strip), tile.columns - 1);
    const Matrix own = scales.blocks.of(tile.group);
    isa::copy_words<1>(
        share.at + (Config::ScaleRing::place_of_row(Config::kMaxRows + strip) + word) * sizeof(float),
        static_cast<const float*>(own.data) + own.offset(tile.group, column / kFp8Block, share.line + word),
        sizeof(float));
  }

  // Skewed rows come as the aligned words that hold them. What lies past a row's end becomes zero.
  template <class Share>
  RAGGEDMM_DEVICE void copy_columns(const Tile& tile, const Matrix& of_first, const Share& share) const {
    const Format format = params_.scales.right.format;
#pragma unroll 1
    for (int strip = 0; strip < kStrips; ++strip) {
      const int32_t first = Config::strip_column(params_.problem, tile, strip);
      const uint32_t column = first_scale_row<Config>(params_, strip, first) + Share::first_row();
      const Matrix own =
          Config::has_up(params_.problem) && strip == 1 ? params_.scales.up.blocks.of(tile.group) : of_first;
      const auto* from = static_cast<const uint8_t*>(own.data);
      int64_t pitch = own.row_stride;
      int32_t bytes = Share::kWords * sizeof(uint32_t);
      if (Config::kMethod == Method::kExpandBytes && has_fp32_scales(format)) {
        const bool is_square = has_square_blocks(format);
        from += own.offset(tile.group, is_square ? column / kFp8Block : column, share.line) * sizeof(float);
        pitch *= is_square ? 0 : sizeof(float);
      } else {
        const auto in_stream = static_cast<int32_t>(share.line * sizeof(uint32_t));
        const int32_t start = in_stream - static_cast<int32_t>(skew_of(own, tile.group, column));
        const int32_t in_row = tile.depth >> byte_block_bits(format);
        bytes = std::clamp(in_row - start, 0, bytes);
        from += own.offset(tile.group, column, 0) + start - (bytes > 0 ? 0 : in_stream);
      }
      share.copy_rows(strip * kStripColumns, std::min(tile.columns - first, int{kStripColumns}), from, pitch,
                      bytes);
    }
  }

  const Params& params_;
  Config::ScaleRing::Writer ring_;
};

}  // namespace raggedmm::sm90
