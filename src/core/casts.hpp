// The steps of FP8 training. FP8 products read both operands along the reduction, so a weight gradient needs
// its two transposed, and an input gradient its weights. Each step here works on squares of 128 by 128.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/quantized.hpp"

namespace raggedmm {

// Up to 128 rows of one group. Transposed, they are padded with zeros to a whole block.
struct RowBlock {
  int32_t first_row, rows;
};

// Those of the first groups come first. The last ones have no rows.
struct RowBlocks {
  RowBlock* table = nullptr;
  int32_t count = 0;

  // That any group sizes can need.
  static constexpr int64_t most(int64_t rows, int64_t groups) {
    return (rows + (kFp8Block - 1) * groups) / kFp8Block;
  }
  [[nodiscard]] int32_t padded_rows() const { return count * kFp8Block; }
};

// Cuts each group into blocks.
struct BlockRowsStep {
  Problem groups;  // only its shape and sizes count
  RowBlocks blocks;
  int32_t* padded_ends = nullptr;  // [groups]
  uint32_t* error_word = nullptr;
};

// transposed(group, column, row) = the code of values(group, row, column), rounded to BF16 first.
struct CastStep {
  Extents extents;
  Matrix values;
  DType dtype = DType::kBFloat16;  // or FP32; or E4M3, whose codes and square scales are only moved
  Rounding rounding = Rounding::kDefault;
  // If there is a table, there is one matrix, and the result has a column for each row of its blocks.
  RowBlocks blocks;
  const int32_t* source_rows = nullptr;  // or the row of `values` that each one takes
  bool leaves_blanks = false;            // blocks that have no rows need not be written
  QuantizedMatrix transposed;            // fp8_1x128, fp8_128x128 or mxfp8, with dense rows of codes
  // Untransposed: the same square blocks, or MXFP8's own. Whatever is without data in these two is not
  // wanted.
  QuantizedMatrix straight;
  Matrix source_scales;

  [[nodiscard]] bool is_mx() const { return has_byte_scales(transposed.scales.format); }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t row_blocks() const {
    return blocks.table != nullptr ? blocks.count : ceil_div(extents.rows, kFp8Block);
  }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE RowBlock block(int32_t index) const {
    if (blocks.table != nullptr) return blocks.table[index];
    return {index * kFp8Block, std::min(extents.rows - index * kFp8Block, int{kFp8Block})};
  }
  // The codes of a block that each transposed line has.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t codes_in_line(const RowBlock& own) const {
    return blocks.table != nullptr ? kFp8Block : own.rows;
  }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int64_t squares() const {
    return int64_t{extents.groups} * row_blocks() * ceil_div(extents.columns, kFp8Block);
  }

  // For weights: the same results, from `values` transposed.
  void turn() {
    std::swap(extents.rows, extents.columns);
    std::swap(transposed, straight);
    // Square blocks have one matrix of scales, which `transposed` keeps.
    if (!is_mx()) transposed.scales.blocks = std::exchange(straight.scales.blocks, {}).transposed();
  }
};

// On a GPU: an ActivationStep of a backward pass, which quantizes its results while it has them. Its rows are
// BF16, aligned, and in whole octets. A result without data is not wanted.
struct GradientCastStep {
  ActivationStep step;  // but for its two Halves
  QuantizedMatrix pre;  // plain, or fp8_1x128
  Matrix grad_pre;
  // In those two, a feature's octet of gate or up starts at first_columns + feature * column_step.
  int32_t first_columns[2] = {};
  int32_t column_step = 1;
  Rounding rounding = Rounding::kDefault;
  RowBlocks blocks;
  QuantizedMatrix grad_rows[2];     // of gate and of up, as fp8_1x128
  QuantizedMatrix grad_columns[2];  // these three are transposed, as in CastStep
  QuantizedMatrix activation_columns;
};

}  // namespace raggedmm
