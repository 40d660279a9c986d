// The caller's description of a quantized operand, checked against its codes.
#pragma once

#include <cstdint>

#include "core/quantized.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/tensor_lists.hpp"

namespace raggedmm {

struct ScaleNames {
  const char *scales, *scale, *global_scale, *zero_point;
};

// kNone for a null pointer.
Format format_of(const char* name, const raggedmm_scales* scales);
Format checked_format(const char* name, int64_t value);

// A Stack's scales. Without any, it stands for those of a plain operand.
class StackScales {
 public:
  StackScales() = default;
  // `codes` must be alike. A product's mat_b has the reduction first, and only it may have blocks across
  // that.
  StackScales(const ScaleNames& names, const raggedmm_scales* scales, const Stack& codes, bool is_mat_b);

  [[nodiscard]] Format format() const { return format_; }
  [[nodiscard]] bool blocks_lie_across() const { return given_.blocks_lie_across != 0; }
  // The elements in a row of this many codes.
  [[nodiscard]] int64_t elements_in(int32_t codes) const {
    return has_nibbles(format_) ? 2 * int64_t{codes} : codes;
  }

  [[nodiscard]] Argument scale(int32_t index) const;
  [[nodiscard]] Argument global_scale(int32_t index) const;
  [[nodiscard]] bool has_zero_points() const { return given_.zero_point != nullptr; }
  [[nodiscard]] Argument zero_point(int32_t index) const;

  // One value, or one for each group.
  void require_global_scale_for(int32_t groups) const;

  // A list gets its tables in the arena.
  [[nodiscard]] Scales scales(Arena& arena, int32_t first_row = 0) const;

  template <class Visitor>
  void for_each(const Visitor& visit) const {
    for (int32_t i = 0; format_ != Format::kNone && i < std::max(count_, 1); ++i) {
      visit(scale(i));
      if (has_global_scale(format_)) visit(global_scale(i));
      if (has_zero_points()) visit(zero_point(i));
    }
  }

 private:
  [[nodiscard]] Matrix blocks_of(const raggedmm_tensor& scale) const;
  [[nodiscard]] Matrix matrix_of_blocks(const raggedmm_tensor* tensors, Arena& arena) const;
  [[nodiscard]] int integer_columns(int32_t columns) const;
  void require_scale_dtype(const Argument& each) const;
  void require_fitting(const Argument& scale, const Argument& codes, int32_t rows, int32_t columns) const;

  ScaleNames names_{};
  raggedmm_scales given_{};
  Format format_ = Format::kNone;
  int32_t count_ = 0;  // zero unless it is a list
  int block_columns_ = 0;
  int rank_ = 2;  // of each tensor of codes
};

// `left` is kNone for plain values of `dtype`.
void require_multipliable(const char* left_name, Format left, DType dtype, const char* right_name,
                          Format right);

}  // namespace raggedmm
