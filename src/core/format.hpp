// The quantized formats: their blocks, their scales, and which of them can be multiplied.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "core/dtype.hpp"
#include "core/host_device.hpp"
#include "raggedmm/raggedmm.h"

namespace raggedmm {

enum class Format : int32_t {
  kNone = 0,
  kFp8Strips = RAGGEDMM_FP8_1X128,
  kFp8Squares = RAGGEDMM_FP8_128X128,
  kFp8Rows = RAGGEDMM_FP8_ROW,
  kFp8Tensor = RAGGEDMM_FP8_TENSOR,
  kMxFp8 = RAGGEDMM_MXFP8,
  kMxFp4 = RAGGEDMM_MXFP4,
  kNvFp4 = RAGGEDMM_NVFP4,
};

inline constexpr int kFp8Block = 128;

constexpr const char* name_of(Format format) {
  return std::array{"none", "fp8_1x128", "fp8_128x128", "fp8_row", "fp8_tensor", "mxfp8", "mxfp4", "nvfp4"}
      [static_cast<int>(format)];
}

// FP32 scales apply to sums. The others are one byte, and their blocks expand to BF16 exactly.
constexpr bool has_fp32_scales(Format format) { return format != Format::kNone && format < Format::kMxFp8; }
constexpr bool has_byte_scales(Format format) { return format >= Format::kMxFp8; }
constexpr bool has_nibbles(Format format) { return format >= Format::kMxFp4; }
// Whether one of its scales depends on every row.
constexpr bool has_tensor_scale(Format format) {
  return format == Format::kFp8Tensor || format == Format::kNvFp4;
}

// The sides of what shares a scale. Zero stands for all.
constexpr int block_rows(Format format) {
  if (format == Format::kFp8Tensor) return 0;
  return format == Format::kFp8Squares ? kFp8Block : 1;
}
constexpr int block_columns(Format format) {
  if (format == Format::kFp8Rows || format == Format::kFp8Tensor) return 0;
  if (format == Format::kNvFp4) return 16;
  return has_byte_scales(format) ? 32 : kFp8Block;
}
constexpr int32_t blocks_in(int32_t extent, int side) { return side == 0 ? 1 : ceil_div(extent, side); }
constexpr uint32_t block_at(uint32_t index, int side) { return side == 0 ? 0 : index / side; }

constexpr int32_t code_bytes(Format format, int32_t columns) {
  return has_nibbles(format) ? columns / 2 : columns;
}

constexpr DType scale_dtype(Format format) {
  if (format == Format::kNvFp4) return DType::kE4M3;
  return has_byte_scales(format) ? DType::kE8M0 : DType::kFloat32;
}

// Whether a quantized left operand goes with this right one.
constexpr bool are_a_pair(Format left, Format right) {
  const auto spans_rows = [](Format format) { return format != Format::kNone && block_columns(format) == 0; };
  if (left == Format::kFp8Strips) return right == Format::kFp8Squares;
  return spans_rows(left) ? spans_rows(right) : has_byte_scales(left) && left == right;
}

constexpr Format next_of(Format format) { return static_cast<Format>(static_cast<int>(format) + 1); }

// Calls body(std::integral_constant<Format, format>), for a format that is not kNone.
template <Format kFirst = Format::kFp8Strips, class Body>
void with_format(Format format, const Body& body) {
  if (format == kFirst) {
    body(std::integral_constant<Format, kFirst>{});
  } else if constexpr (kFirst != Format::kNvFp4) {
    with_format<next_of(kFirst)>(format, body);
  }
}

}  // namespace raggedmm
