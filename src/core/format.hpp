// The one table of quantized formats. Python, validation, the CPU back end and the kernels ask it for
// properties. Only the code that converts a format's bits names that format.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/dtype.hpp"
#include "core/enum_set.hpp"
#include "core/host_device.hpp"
#include "raggedmm/raggedmm.h"

namespace raggedmm {

enum class Format : int32_t {
  kNone = 0,
  kFp8Block1x128 = RAGGEDMM_FP8_1X128,
  kFp8Block128x128 = RAGGEDMM_FP8_128X128,
  kFp8Rows = RAGGEDMM_FP8_ROW,
  kFp8Tensor = RAGGEDMM_FP8_TENSOR,
  kMxFp8 = RAGGEDMM_MXFP8,
  kMxFp4 = RAGGEDMM_MXFP4,
  kNvFp4 = RAGGEDMM_NVFP4,
  kInt4 = RAGGEDMM_INT4,
};

inline constexpr int kFp8Block = 128;

struct FormatRow {
  const char* name;
  int bits;                       // of a code
  int block_rows, block_columns;  // what shares a scale; zero stands for all
  DType scale_dtype;
  bool has_global_scale;
  EnumSet<Format> weights;  // what rows in this format can be multiplied by
  // Then each tensor has its own zero points, dtype of scales and width of blocks, of which this is the
  // least.
  bool is_integer = false;
};

// In the order of Format.
inline constexpr std::array kFormats = [] {
  using enum DType;
  using enum Format;
  return std::array{
      FormatRow{"none", 16, 1, kFp8Block, kBFloat16, false, {}},
      FormatRow{"fp8_1x128", 8, 1, kFp8Block, kFloat32, false, {kFp8Block128x128, kMxFp4}},
      FormatRow{"fp8_128x128", 8, kFp8Block, kFp8Block, kFloat32, false, {}},
      FormatRow{"fp8_row", 8, 1, 0, kFloat32, false, {kFp8Rows, kFp8Tensor}},
      FormatRow{"fp8_tensor", 8, 0, 0, kFloat32, false, {kFp8Rows, kFp8Tensor}},
      FormatRow{"mxfp8", 8, 1, 32, kE8M0, false, {kMxFp8}},
      FormatRow{"mxfp4", 4, 1, 32, kE8M0, false, {kMxFp4}},
      FormatRow{"nvfp4", 4, 1, 16, kE4M3, true, {kNvFp4}},
      FormatRow{"int4", 4, 1, 32, kBFloat16, false, {}, true},
  };
}();
inline constexpr int kFormatCount = kFormats.size();

// A kernel cannot index the table, so these two read it at compile time.
template <auto kField, int kRow = kFormatCount - 1>
constexpr auto field_of(Format format) {
  constexpr auto kValue = kFormats[kRow].*kField;
  if constexpr (kRow > 0) {
    if (format != static_cast<Format>(kRow)) return field_of<kField, kRow - 1>(format);
  }
  return kValue;
}

// Whether the field has one of the values. Where those rows are neighbours, it costs one comparison.
template <auto kField, auto... kValues>
constexpr bool field_is(Format format) {
  constexpr uint32_t kRows = [] {
    uint32_t rows = 0;
    for (int row = 0; row < kFormatCount; ++row)
      rows |= ((kFormats[row].*kField == kValues) || ...) ? 1U << row : 0;
    return rows;
  }();
  constexpr int kFirst = std::countr_zero(kRows);
  constexpr int kCount = std::popcount(kRows);
  const auto row = static_cast<int>(format);
  if constexpr (kRows >> kFirst != (1U << kCount) - 1) return (kRows >> row & 1) != 0;
  if constexpr (kCount > 1 && kFirst + kCount == kFormatCount) return row >= kFirst;
  return static_cast<uint32_t>(row - kFirst) < kCount;
}

constexpr const char* name_of(Format format) { return kFormats.at(static_cast<size_t>(format)).name; }
constexpr int block_rows(Format format) { return field_of<&FormatRow::block_rows>(format); }
constexpr int block_columns(Format format) { return field_of<&FormatRow::block_columns>(format); }
constexpr DType scale_dtype(Format format) { return field_of<&FormatRow::scale_dtype>(format); }
constexpr bool can_multiply(Format rows, Format weights) {
  return field_of<&FormatRow::weights>(rows).has(weights);
}

constexpr bool has_nibbles(Format format) { return field_is<&FormatRow::bits, 4>(format); }
constexpr bool is_integer(Format format) { return field_is<&FormatRow::is_integer, true>(format); }
// FP32 scales apply to sums. Blocks with one-byte scales expand to BF16 exactly.
constexpr bool has_fp32_scales(Format format) {
  return field_is<&FormatRow::scale_dtype, DType::kFloat32>(format);
}
constexpr bool has_e4m3_scales(Format format) {
  return field_is<&FormatRow::scale_dtype, DType::kE4M3>(format);
}
constexpr bool has_byte_scales(Format format) {
  return field_is<&FormatRow::scale_dtype, DType::kE8M0, DType::kE4M3>(format);
}
constexpr bool has_square_blocks(Format format) {
  return field_is<&FormatRow::block_rows, kFp8Block>(format);
}
constexpr bool has_fp8_blocks(Format format) {
  return has_fp32_scales(format) && block_columns(format) == kFp8Block;
}
// The formats whose blocks may lie along a reduction that the groups split.
constexpr bool has_weight_gradient(Format format) {
  return has_fp8_blocks(format) || format == Format::kMxFp8;
}
constexpr bool has_one_scale(Format format) { return field_is<&FormatRow::block_rows, 0>(format); }
constexpr bool has_global_scale(Format format) {
  return field_is<&FormatRow::has_global_scale, true>(format);
}
// Whether one of its scales depends on every row.
constexpr bool has_tensor_scale(Format format) { return has_one_scale(format) || has_global_scale(format); }

// The base-2 logarithm of block_columns: for one-byte scales, and for any. A scale for a whole row counts as
// one for kFp8Block.
constexpr int byte_block_bits(Format format) {
  return field_is<&FormatRow::block_columns, 16>(format) ? 4 : 5;
}
constexpr int block_column_bits(Format format) {
  return has_byte_scales(format) ? byte_block_bits(format) : 7;
}

constexpr int32_t blocks_in(int32_t extent, int side) { return side == 0 ? 1 : ceil_div(extent, side); }
constexpr uint32_t block_at(uint32_t index, int side) { return side == 0 ? 0 : index / side; }
constexpr int32_t code_bytes(Format format, int32_t columns) {
  return has_nibbles(format) ? columns / 2 : columns;
}

// Returns body(std::integral_constant<Format, format>), for a format of floating-point codes.
template <int kRow = 1, class Body>
auto with_format(Format format, const Body& body) {
  constexpr auto kFormat = static_cast<Format>(kRow);
  static_assert(block_columns(kFormat) == 0 || block_columns(kFormat) == 1 << block_column_bits(kFormat));
  if constexpr (kRow + 1 < kFormatCount && !is_integer(static_cast<Format>(kRow + 1))) {
    if (format != kFormat) return with_format<kRow + 1>(format, body);
  }
  return body(std::integral_constant<Format, kFormat>{});
}

}  // namespace raggedmm
