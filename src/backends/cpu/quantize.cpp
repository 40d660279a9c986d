// The steps on quantized tensors.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "backends/cpu/elements.hpp"
#include "backends/cpu/steps.hpp"
#include "backends/cpu/threads.hpp"

namespace raggedmm::cpu {
namespace {

float value_of(const QuantizeStep& step, int32_t group, int32_t row, int32_t column) {
  return step.is_counted(group, row)
             ? load(step.values.data, step.dtype, step.values.offset(group, row, column))
             : 0;
}

TensorScale tensor_scale_of(const QuantizeStep& step, int32_t group) {
  if (!has_tensor_scale(step.format())) return {};
  if (step.is_global_scale_given) return step.given_tensor_scale(group);
  float largest = 0;
  Interruption interruption;
  for (int32_t row = 0; row < step.extents.rows && !interruption.is_requested(); ++row) {
    if (!step.bears_on_tensor_scale(group, row)) continue;
    for (int32_t column = 0; column < step.extents.columns; ++column) {
      const float magnitude = std::fabs(value_of(step, group, row, column));
      if (is_finite(magnitude)) largest = std::max(largest, magnitude);
    }
  }
  interruption.throw_if_requested();
  const TensorScale found = tensor_scale_of(step.format(), largest);
  step.store_tensor_scale(group, found.scale);
  return found;
}

struct Block {
  int32_t group, first_row, end_row, first_column, end_column;
};

float largest_in(const QuantizeStep& step, const Block& block) {
  float largest = 0;
  for (int32_t row = block.first_row; row < block.end_row; ++row) {
    for (int32_t column = block.first_column; column < block.end_column; ++column) {
      const float magnitude = std::fabs(value_of(step, block.group, row, column));
      if (!is_finite(magnitude)) return magnitude;
      largest = std::max(largest, magnitude);
    }
  }
  return largest;
}

template <Format kFormat>
void quantize_block(const QuantizeStep& step, const Block& block, TensorScale tensor) {
  const BlockScale<kFormat> scale(largest_in(step, block), step.rounding, tensor);
  const Matrix& codes = step.result.codes;
  for (int32_t row = block.first_row; row < block.end_row; ++row) {
    const auto divided = [&](int32_t column) {
      return scale.divide(value_of(step, block.group, row, column));
    };
    const auto byte_at = [&](int32_t i) {
      if (scale.is_nan()) return kNanBlockByte<kFormat>;
      return has_nibbles(kFormat) ? to_e2m1(divided(2 * i)) | to_e2m1(divided(2 * i + 1)) << 4
                                  : to_e4m3(divided(i));
    };
    step.for_each_place(row, [&](int32_t place) {
      step.store_scale(block.group, place, block.first_column, scale);
      uint8_t* line = static_cast<uint8_t*>(codes.data) + codes.offset(block.group, place, 0);
      for (int32_t i = code_bytes(kFormat, block.first_column); i < code_bytes(kFormat, block.end_column);
           ++i)
        line[i] = byte_at(i);
    });
  }
}

void quantize_integers(const QuantizeStep& step, int32_t group, int32_t row, int32_t first, int32_t end) {
  const Scales& scales = step.result.scales;
  Reach reach;
  for (int32_t column = first; column < end && !std::isnan(reach.above); ++column) {
    const float value = value_of(step, group, row, column);
    reach = {std::max(reach.below, -value), std::isnan(value) ? value : std::max(reach.above, value)};
  }
  const float stored = rounded(reach.scale(scales.has_zero_points()), scales.dtype);
  const IntegerScale scale(stored, reach, scales.has_zero_points());
  store(scales.blocks.data, scales.dtype, scales.offset(scales.blocks, group, row, first), stored);
  step.store_zero_point(group, row, first, scale.zero_point());
  const auto code_at = [&](int32_t column) { return scale.code_of(value_of(step, group, row, column)); };
  uint8_t* line = static_cast<uint8_t*>(step.result.codes.data) + step.result.codes.offset(group, row, 0);
  for (int32_t column = first; column < end; column += 2)
    line[column / 2] = code_at(column) | code_at(column + 1) << 4;
}

void quantize_integers(const QuantizeStep& step) {
  const Extents& extents = step.extents;
  const int32_t width = step.integer_columns();
  for_each_index(extents.all_rows(), extents.columns, [&](int32_t index) {
    for (int32_t first = 0; first < extents.columns; first += width)
      quantize_integers(step, index / extents.rows, index % extents.rows, first, first + width);
  });
}

void swizzle(const ScaleMatrix& matrix, uint8_t* to) {
  for (int32_t block = 0; block < matrix.row_blocks(); ++block) {
    for (int line = 0; line < kAtomRows; ++line)
      matrix.swizzle_line(block, line, to + block * matrix.row_block_bytes());
  }
}

}  // namespace

void compute(const QuantizeStep& step) {
  if (is_integer(step.format())) {
    quantize_integers(step);
    return;
  }
  const int32_t rows = step.extents.rows;
  const int32_t columns = step.extents.columns;
  const int32_t height = std::max(block_rows(step.format()), 1);
  const int side = block_columns(step.format());
  const int32_t width = side == 0 ? columns : side;
  for (int32_t group = 0; group < step.extents.groups; ++group) {
    const TensorScale tensor = tensor_scale_of(step, group);
    for_each_index(ceil_div(rows, height), int64_t{height} * columns, [&](int32_t band) {
      for (int32_t i = 0; i < blocks_in(columns, side); ++i) {
        const Block block{group, band * height, std::min((band + 1) * height, rows), i * width,
                          std::min((i + 1) * width, columns)};
        with_format(step.format(),
                    [&](auto format) { quantize_block<decltype(format)::value>(step, block, tensor); });
      }
    });
  }
}

void compute(const DequantizeStep& step) {
  for_each_index(step.used_rows.among(step.extents.all_rows()), step.extents.columns, [&](int32_t index) {
    const int32_t group = index / step.extents.rows;
    const int32_t row = index % step.extents.rows;
    for (int32_t column = 0; column < step.extents.columns; ++column)
      store(step.values.data, step.dtype, step.values.offset(group, row, column),
            dequantized(step.source, group, row, column));
  });
}

void compute(const PrepareStep& step) {
  for_each_index(step.extents.all_rows(), step.extents.columns, [&](int32_t index) {
    for (int32_t word = 0; word < step.extents.columns / 4; ++word)
      step.prepare_word(index / step.extents.rows, index % step.extents.rows, word);
  });
}

void compute(const SwizzleStep& step) {
  const int64_t block_bytes = step.source.row_block_bytes();
  if (step.row_blocks() == 0 || block_bytes == 0) return;
  std::memset(step.out, 0, step.row_blocks() * block_bytes);
  for (int32_t group = 0, begin = 0; group < step.groups; ++group) {
    if (step.offsets.data == nullptr) {
      swizzle(step.slab(group), step.out + int64_t{group} * step.source.row_blocks() * block_bytes);
    } else {
      const auto end = static_cast<int32_t>(step.offsets[group]);
      swizzle(step.source.slice(begin, end), step.out + (begin / kAtomRows + group) * block_bytes);
      begin = end;
    }
  }
}

void compute(const TransformStep& step) {
  uint8_t* to = step.buffer;
  for (size_t i = 0; i < step.tensors.size(); ++i) {
    const ScaleMatrix matrix = step.matrix(i);
    step.pointers[i] = to;
    swizzle(matrix, to);
    to += matrix.row_blocks() * matrix.row_block_bytes();
  }
}

}  // namespace raggedmm::cpu
