// The steps of FP8 training.
#include <algorithm>
#include <cmath>
#include <type_traits>
#include <utility>

#include "backends/cpu/elements.hpp"
#include "backends/cpu/steps.hpp"
#include "backends/cpu/threads.hpp"
#include "core/schedule.hpp"

namespace raggedmm::cpu {
namespace {

// The values of a block of rows that share a scale.
struct Cell {
  int32_t group, index;
  RowBlock block;
  int32_t first_row, end_row, first_column, end_column;
};

float value_of(const CastStep& step, const Cell& cell, int32_t row, int32_t column) {
  if (row >= cell.block.rows) return 0;
  const int32_t own = cell.block.first_row + row;
  const Matrix values = step.values.of(cell.group);
  const int64_t offset =
      values.offset(cell.group, step.source_rows != nullptr ? step.source_rows[own] : own, column);
  return rounded(load(values.data, step.dtype, offset), DType::kBFloat16);
}

float largest_in(const CastStep& step, const Cell& cell) {
  float largest = 0;
  for (int32_t row = cell.first_row; row < cell.end_row; ++row) {
    for (int32_t column = cell.first_column; column < cell.end_column; ++column) {
      const float magnitude = std::fabs(value_of(step, cell, row, column));
      if (!is_finite(magnitude)) return magnitude;
      largest = std::max(largest, magnitude);
    }
  }
  return largest;
}

template <Format kFormat>
void cast(const CastStep& step, const Cell& cell, bool transposes) {
  using Element = std::conditional_t<has_fp32_scales(kFormat), uint32_t, uint8_t>;
  const auto& [codes, scales] = transposes ? step.transposed : step.straight;
  const auto place_of = [&](int32_t row, int32_t column) {
    const int32_t padded = cell.index * kFp8Block + row;
    return transposes ? std::pair(column, padded) : std::pair(padded, column);
  };
  const BlockScale<kFormat> scale(largest_in(step, cell), step.rounding);
  if (scales.blocks.data != nullptr) {
    const auto [line, along] = place_of(cell.first_row, cell.first_column);
    static_cast<Element*>(scales.blocks.data)[scales.offset(scales.blocks, cell.group, line, along)] =
        static_cast<Element>(scale.bits());
  }
  for (int32_t row = cell.first_row; row < cell.end_row && codes.data != nullptr; ++row) {
    for (int32_t column = cell.first_column; column < cell.end_column; ++column) {
      const auto [line, along] = place_of(row, column);
      static_cast<uint8_t*>(codes.data)[codes.offset(cell.group, line, along)] =
          scale.is_nan() ? kNanBlockByte<kFormat> : to_e4m3(scale.divide(value_of(step, cell, row, column)));
    }
  }
}

void cast_block(const CastStep& step, int32_t group, int32_t index, bool transposes) {
  const RowBlock block = step.block(index);
  if (!(transposes ? step.transposed : step.straight).has_data() || (block.rows == 0 && step.leaves_blanks))
    return;
  const Format format = step.transposed.scales.format;
  const int32_t rows = step.codes_in_line(block);
  const int32_t columns = step.extents.columns;
  const int32_t height = transposes ? block_columns(format) : block_rows(format);
  const int32_t width = transposes ? block_rows(format) : block_columns(format);
  const auto cast_cell = step.is_mx() ? cast<Format::kMxFp8> : cast<Format::kFp8Block1x128>;
  for (int32_t row = 0; row < rows; row += height) {
    for (int32_t column = 0; column < columns; column += width) {
      cast_cell(
          step,
          {group, index, block, row, std::min(row + height, rows), column, std::min(column + width, columns)},
          transposes);
    }
  }
}

}  // namespace

void compute(const BlockRowsStep& step) {
  const TileShape unused;
  int32_t count = 0;
  for_each_segment(Schedule<false>(step.groups, unused), [&](const Extent& group) {
    if (group.is_blank != 0) return;
    for (int32_t row = 0; row < group.rows; row += kFp8Block)
      step.blocks.table[count++] = {group.first_row + row, std::min(group.rows - row, kFp8Block)};
    step.padded_ends[group.group] = count * kFp8Block;
  });
  std::fill_n(step.blocks.table + count, step.blocks.count - count, RowBlock{});
}

void compute(const CastStep& step) {
  for (int32_t group = 0; group < step.extents.groups; ++group) {
    for_each_index(step.row_blocks(), int64_t{kFp8Block} * step.extents.columns, [&](int32_t index) {
      for (const bool transposes : {true, false}) cast_block(step, group, index, transposes);
    });
  }
}

void compute(const GradientCastStep& /*step*/) {
  fail(RAGGEDMM_RUNTIME_ERROR, "the CPU was given a fused step, which is a bug");
}

}  // namespace raggedmm::cpu
