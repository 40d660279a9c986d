// A quantized matrix, and the steps that make, read and rearrange one. Each back end has a function for each.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/codes.hpp"
#include "core/format.hpp"
#include "core/integers.hpp"
#include "core/problem.hpp"
#include "core/steps.hpp"

namespace raggedmm {

// Rows and columns are those of the matrix as it is stored, so blocks run along the columns.
struct Scales {
  Format format = Format::kNone;
  bool is_prepared = false;
  int32_t first_row = 0;  // of the codes, if they are the lower part of a matrix
  Matrix blocks;          // its stride is zero in a dimension that one scale spans
  Matrix global;          // for NVFP4: one element for each group
  // For INT4. Without zero points, each is kMiddleCode.
  Matrix zero_points;
  DType dtype = DType::kBFloat16;
  int32_t block_bits = 0;  // as block_column_bits, and 31 for a whole row

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int column_bits() const {
    return is_integer(format) ? block_bits : block_column_bits(format);
  }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int scale_bytes() const {
    return size_of(is_integer(format) ? dtype : scale_dtype(format));
  }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool has_zero_points() const {
    return zero_points.data != nullptr || zero_points.list != nullptr;
  }
  // Whether one kernel can read both in step.
  [[nodiscard]] bool is_like(const Scales& other) const {
    return format == other.format && is_prepared == other.is_prepared && dtype == other.dtype &&
           block_bits == other.block_bits && has_zero_points() == other.has_zero_points();
  }

  // Where in blocks.of(group) an element's scale lies.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int64_t offset(const Matrix& own, int32_t group, uint32_t row,
                                                    uint32_t column) const {
    return own.offset(group, (first_row + row) >> (has_square_blocks(format) ? 7 : 0),
                      column >> column_bits());
  }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE float of_block(int32_t group, int32_t row, int32_t column) const {
    const Matrix own = blocks.of(group);
    const int64_t at = offset(own, group, row, column);
    if (has_byte_scales(format)) return from_byte_scale(format, static_cast<const uint8_t*>(own.data)[at]);
    if (has_fp32_scales(format) || dtype == DType::kFloat32) return static_cast<const float*>(own.data)[at];
    return from_scale_bits(dtype, static_cast<const uint16_t*>(own.data)[at]);
  }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE float zero_point_of(int32_t group, int32_t row, int32_t column) const {
    const Matrix own = zero_points.of(group);
    if (own.data == nullptr) return kMiddleCode;
    return static_cast<const uint8_t*>(own.data)[offset(own, group, row, column)];
  }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE float of_group(int32_t group) const {
    const Matrix own = global.of(group);
    return own.data == nullptr ? 1 : static_cast<const float*>(own.data)[own.offset(group, 0, 0)];
  }
};

// Those of a product's operands.
struct OperandScales {
  Scales left, right, up;
};

struct QuantizedMatrix {
  Matrix codes;  // in bytes; or plain values, if there is no format
  Scales scales;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool has_data() const {
    return codes.data != nullptr || scales.blocks.data != nullptr;
  }

  // Before any scale, but less its zero point.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE float code_at(int32_t group, int32_t row, uint32_t column) const {
    const Matrix own = codes.of(group);
    const auto byte = [&](uint32_t index) -> uint32_t {
      return static_cast<const uint8_t*>(own.data)[own.offset(group, row, index)];
    };
    if (!has_nibbles(scales.format)) return from_e4m3(byte(column));
    const uint32_t index = column / 2;
    const uint32_t first = index / kPreparedRunBytes * kPreparedRunBytes + index % 4 * 4 + column % 2 * 2;
    const auto pair = static_cast<int>(index / 4 % 4);
    const auto prepared_code = [&] {
      return is_integer(scales.format) ? byte(first + pair / 2) >> pair % 2 * 4
                                       : byte_of_prepared(byte(first) | byte(first + 1) << 8, pair);
    };
    const uint32_t code = scales.is_prepared ? prepared_code() : byte(index) >> column % 2 * 4;
    if (!is_integer(scales.format)) return from_e2m1(code);
    return static_cast<float>(code & 15) - scales.zero_point_of(group, row, static_cast<int32_t>(column));
  }
};

struct Extents {
  int32_t groups = 1;
  int32_t rows = 0;
  int32_t columns = 0;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t all_rows() const { return groups * rows; }
  [[nodiscard]] bool is_empty() const { return groups == 0 || rows == 0 || columns == 0; }
};

struct QuantizeStep {
  Extents extents;
  Matrix values;
  DType dtype = DType::kBFloat16;
  int32_t most_partial_maxima = 2048;  // as many blocks as fill a GPU
  QuantizedMatrix result;              // with dense rows of codes
  Rounding rounding = Rounding::kDefault;
  bool is_global_scale_given = false;
  GroupSizes counts;           // if it has data, each group's later rows count as zeros
  bool leaves_blanks = false;  // there is one group, and those rows need not be written
  // If it has a row_of_pair, the rows are tokens, and each one's result goes to the rows of its pairs.
  Routing routing;
  bool keeps_tokens = false;  // the routing then only tells which tokens bear on a tensor's scale
  Matrix expanded;            // on a GPU, it may get each code times its block's one-byte scale, as BF16
  // On a GPU and for fp8_1x128, the values may be the activations of these.
  Halves pre;
  Activation activation;
  // For a tensor's scale on a GPU: [groups], and [groups, partial_maxima_in_group()]. Null if it is small.
  TensorScale* tensor_scales = nullptr;
  float* partial_maxima = nullptr;
  uint32_t* error_word = nullptr;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE Format format() const { return result.scales.format; }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool finds_tensor_scale() const {
    return has_tensor_scale(format()) && !is_global_scale_given;
  }
  // Every block of threads then finds the tensor's scale for itself, which saves two launches.
  [[nodiscard]] bool is_small() const {
    return extents.groups == 1 && !extents.is_empty() && int64_t{extents.rows} * extents.columns <= 1 << 16;
  }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t partial_maxima_in_group() const {
    return std::clamp(ceil_div(extents.rows, 8), 1,
                      std::max(most_partial_maxima / std::max(extents.groups, 1), 1));
  }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool is_counted(int32_t group, int32_t row) const {
    return counts.data == nullptr || row < counts[group];
  }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t written_rows() const {
    return leaves_blanks ? static_cast<int32_t>(counts[0]) : extents.all_rows();
  }

  // Calls visit(row) for each row of the result that this one goes to.
  template <class Visitor>
  RAGGEDMM_HOST_DEVICE void for_each_place(int32_t row, const Visitor& visit) const {
    if (routing.row_of_pair == nullptr || keeps_tokens) {
      visit(row);
      return;
    }
    for (int32_t slot = 0; slot < routing.top_k; ++slot) {
      if (const int32_t place = routing.row_of_pair[row * routing.top_k + slot]; routing.has(place))
        visit(place);
    }
  }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool bears_on_tensor_scale(int32_t group, int32_t row) const {
    bool has_place = routing.row_of_pair == nullptr;
    for (int32_t slot = 0; slot < routing.top_k && !has_place; ++slot)
      has_place = routing.has(routing.row_of_pair[row * routing.top_k + slot]);
    return has_place && is_counted(group, row);
  }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool has_bad_global_scale(int32_t group) const {
    return is_global_scale_given && is_bad_global_scale(result.scales.of_group(group));
  }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE TensorScale given_tensor_scale(int32_t group) const {
    return given_scale(result.scales.of_group(group));
  }

  RAGGEDMM_HOST_DEVICE void store_tensor_scale(int32_t group, float scale) const {
    const Matrix& to = has_global_scale(format()) ? result.scales.global : result.scales.blocks;
    static_cast<float*>(to.data)[to.offset(group, 0, 0)] = scale;
  }

  // Of an INT4 block.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t integer_columns() const {
    return static_cast<int32_t>(std::min<uint32_t>(extents.columns, 1U << result.scales.block_bits));
  }

  RAGGEDMM_HOST_DEVICE void store_zero_point(int32_t group, int32_t row, int32_t column,
                                             uint32_t code) const {
    const Matrix& to = result.scales.zero_points;
    if (to.data != nullptr)
      static_cast<uint8_t*>(to.data)[result.scales.offset(to, group, row, column)] = code;
  }

  template <Format kFormat>
  RAGGEDMM_HOST_DEVICE void store_scale(int32_t group, int32_t row, uint32_t column,
                                        BlockScale<kFormat> scale) const {
    if constexpr (!has_one_scale(kFormat)) {
      const Matrix& to = result.scales.blocks;
      const int64_t at =
          to.offset(group, block_at(row, block_rows(kFormat)), block_at(column, block_columns(kFormat)));
      using Element = std::conditional_t<has_fp32_scales(kFormat), uint32_t, uint8_t>;
      static_cast<Element*>(to.data)[at] = static_cast<Element>(scale.bits());
    }
  }
};

// Copies each token's codes and scales to the rows of its pairs.
struct GatherCodesStep {
  struct Part {
    Matrix tokens, rows;
    int32_t columns = 0;
    int32_t element_bytes = 1;
  };

  Routing routing;
  Part parts[2];
};

// values = code * the block's scale * the group's, in FP32, and rounded once.
struct DequantizeStep {
  Extents extents;
  QuantizedMatrix source;
  Matrix values;
  DType dtype = DType::kBFloat16;
  UsedRows used_rows;
};

// The columns are bytes of 4-bit codes, in whole runs.
struct PrepareStep {
  Extents extents;
  Matrix stored, prepared;
  bool are_integers = false;

  RAGGEDMM_HOST_DEVICE void prepare_word(int32_t group, int32_t row, int32_t word) const {
    uint32_t bits = 0;
    for (int pair = 0; pair < 4; ++pair) {
      const int32_t byte = word / 4 * kPreparedRunBytes + pair * 4 + word % 4;
      const uint32_t codes = static_cast<const uint8_t*>(stored.data)[stored.offset(group, row, byte)];
      bits |= are_integers ? prepared_integers(codes, pair) : prepared_bits(codes, pair);
    }
    for (int byte = 0; byte < 4; ++byte)
      static_cast<uint8_t*>(prepared.data)[prepared.offset(group, row, 4 * word + byte)] = bits >> 8 * byte;
  }
};

}  // namespace raggedmm
