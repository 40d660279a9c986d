// The steps of FP8 training.
#include <algorithm>
#include <cmath>

#include "backends/cpu/elements.hpp"
#include "backends/cpu/steps.hpp"
#include "backends/cpu/threads.hpp"
#include "core/schedule.hpp"

namespace raggedmm::cpu {
namespace {

// Some columns of a block of rows, which share a scale.
struct Cell {
  int32_t group, index;
  RowBlock block;
  int32_t first_column, end_column;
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
  for (int32_t row = 0; row < cell.block.rows; ++row) {
    for (int32_t column = cell.first_column; column < cell.end_column; ++column) {
      const float magnitude = std::fabs(value_of(step, cell, row, column));
      if (!is_finite(magnitude)) return magnitude;
      largest = std::max(largest, magnitude);
    }
  }
  return largest;
}

void cast(const CastStep& step, const Cell& cell) {
  const BlockScale<Format::kFp8Block1x128> scale(largest_in(step, cell), step.rounding);
  const Scales& scales = step.transposed.scales;
  static_cast<uint32_t*>(scales.blocks.data)[scales.offset(scales.blocks, cell.group, cell.first_column,
                                                           cell.index * kFp8Block)] = scale.bits();
  const auto put = [&](const Matrix& codes, int32_t line, int32_t place, uint32_t code) {
    if (codes.data != nullptr)
      static_cast<uint8_t*>(codes.data)[codes.offset(cell.group, line, place)] = code;
  };
  for (int32_t row = 0; row < step.codes_in_line(cell.block); ++row) {
    for (int32_t column = cell.first_column; column < cell.end_column; ++column) {
      const uint32_t code = scale.is_nan() ? 0 : to_e4m3(scale.divide(value_of(step, cell, row, column)));
      put(step.transposed.codes, column, cell.index * kFp8Block + row, code);
      put(step.straight, cell.index * kFp8Block + row, column, code);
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
  const int32_t columns = step.extents.columns;
  const int32_t width = block_rows(step.transposed.scales.format);
  for (int32_t group = 0; group < step.extents.groups; ++group) {
    for_each_index(step.row_blocks(), int64_t{kFp8Block} * columns, [&](int32_t index) {
      const RowBlock block = step.block(index);
      if (block.rows == 0 && step.leaves_blanks) return;
      for (int32_t first = 0; first < columns; first += width)
        cast(step, {group, index, block, first, std::min(first + width, columns)});
    });
  }
}

void compute(const GradientCastStep& /*step*/) {
  fail(RAGGEDMM_RUNTIME_ERROR, "the CPU was given a fused step, which is a bug");
}

}  // namespace raggedmm::cpu
