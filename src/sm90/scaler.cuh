// The scaler: a warp that fetches a quantized tile's scales from wherever a checkpoint left them. TMA could
// not: their rows may start at any byte.
//
//   | Method    | A line's rows are     | A word is                            | What they share      |
//   |-----------|-----------------------|--------------------------------------|----------------------|
//   | FP8       | those of the tile     | a block's FP32 scale                 | the weights' scales  |
//   | expanding | the strips' columns   | that, or four one-byte scales        | nothing              |
#pragma once

#include <algorithm>
#include <cstdint>

#include "sm90/config.cuh"
#include "sm90/params.hpp"

namespace raggedmm::sm90 {

template <class Config>
RAGGEDMM_DEVICE constexpr int lines_in_stage(Format weights) {
  return Config::kStageDepth / (weights == Format::kNvFp4 ? 64 : 128);
}

// How far past a word's start a column's one-byte scales begin.
RAGGEDMM_DEVICE uint32_t skew_of(const Matrix& scales, int32_t group, uint32_t column) {
  return (reinterpret_cast<uintptr_t>(scales.data) + scales.offset(group, column, 0)) % sizeof(uint32_t);
}

template <class Config>
class Scaler {
 public:
  RAGGEDMM_DEVICE Scaler(const QuantizedParams& params, Config::Shared& shared)
      : params_(params), ring_(shared.scales) {}

  RAGGEDMM_DEVICE void load(const Tile& tile) {
    if (tile.depth == 0) return;
    const uint32_t blocks = Config::block_count(tile);
    if constexpr (Config::kExpands) {
      const uint32_t lines =
          blocks * lines_in_stage<Config>(params_.scales.right.format) + (params_.are_scales_skewed ? 1 : 0);
      ring_.write(lines, [&](uint32_t word, isa::SharedAddress line) { copy_columns(tile, word, line); });
    } else {
      ring_.write(blocks, [&](uint32_t block, isa::SharedAddress line) {
        copy_tokens(tile, block, line);
        if (params_.scales.right.format == Format::kFp8Squares) copy_squares(tile, block, line);
      });
    }
  }

 private:
  using Writer = Config::ScaleRing::Writer;

  RAGGEDMM_DEVICE void copy_tokens(const Tile& tile, uint32_t block, isa::SharedAddress line) const {
    const Matrix& scales = params_.scales.left.blocks;
    const float* from = static_cast<const float*>(scales.data) +
                        scales.offset(tile.group, tile.first_row + Writer::own_row(), block);
    Writer::copy_rows(line, reinterpret_cast<const uint8_t*>(from), scales.row_stride * sizeof(float),
                      tile.rows, sizeof(float));
  }

  // One for each 64 columns, as `up` may start in the middle of a square.
  RAGGEDMM_DEVICE void copy_squares(const Tile& tile, uint32_t block, isa::SharedAddress line) const {
    constexpr uint32_t kInStrip = Config::kStripColumns / kMmaRows;
    const uint32_t index = Writer::own_row();
    if (index >= Config::kStrips * kInStrip) return;
    const Scales& scales =
        Config::has_up(params_.problem) && index >= kInStrip ? params_.scales.up : params_.scales.right;
    const int32_t column =
        Config::strip_column(params_.problem, tile, index / kInStrip) + index % kInStrip * kMmaRows;
    const Matrix own = scales.blocks.of(tile.group);
    const int64_t offset = own.offset(
        tile.group, static_cast<uint32_t>(scales.first_row + std::min(column, tile.columns - 1)) / kFp8Block,
        block);
    isa::copy_word(line + (Config::kScaledRows + index) * sizeof(float),
                   static_cast<const float*>(own.data) + offset, sizeof(float));
  }

  // Skewed rows come as the aligned words that hold them. What lies past a row's end becomes zero.
  RAGGEDMM_DEVICE void copy_columns(const Tile& tile, uint32_t word, isa::SharedAddress line) const {
    const Format format = params_.scales.right.format;
    const Matrix own = params_.scales.right.blocks.of(tile.group);
#pragma unroll 1
    for (int strip = 0; strip < Config::kStrips; ++strip, line += kMmaRows * sizeof(uint32_t)) {
      const int32_t first = Config::strip_column(params_.problem, tile, strip);
      const uint32_t column = first + Writer::own_row();
      const auto* from = static_cast<const uint8_t*>(own.data);
      int64_t pitch = own.row_stride;
      int32_t bytes = sizeof(uint32_t);
      if (Config::kMethod == Method::kExpandBytes && has_fp32_scales(format)) {
        const bool is_square = format == Format::kFp8Squares;
        from += own.offset(tile.group, is_square ? column / kFp8Block : column, word) * sizeof(float);
        pitch *= is_square ? 0 : sizeof(float);
      } else {
        const int32_t start =
            static_cast<int32_t>(word * sizeof(uint32_t) - skew_of(own, tile.group, column));
        const int32_t in_row = tile.depth >> (format == Format::kNvFp4 ? 4 : 5);
        bytes = std::clamp(in_row - start, 0, bytes);
        from += own.offset(tile.group, column, 0) + start - (bytes > 0 ? 0 : word * sizeof(uint32_t));
      }
      Writer::copy_rows(line, from, pitch, std::min(tile.columns - first, int{kMmaRows}), bytes);
    }
  }

  const QuantizedParams& params_;
  Writer ring_;
};

}  // namespace raggedmm::sm90
