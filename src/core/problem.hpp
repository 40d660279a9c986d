// The one product that every form of grouped_mm comes down to:
//
//   out(g, row, column) = scale * (sum over k of left(g, row, k) * right(g, k, column)) + bias(g, column)
//
// In a forward pass the rows are tokens, `left` holds activations and `right` the experts' weights.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"
#include "core/format.hpp"
#include "core/host_device.hpp"
#include "raggedmm/raggedmm.h"

namespace raggedmm {

// Rows, columns, depth and groups stay below this, so that they can be rounded up to a tile in 32 bits.
inline constexpr int64_t kMaxExtent = RAGGEDMM_MAX_EXTENT;

// Blank slabs double the number of segments, which must fit in 32 bits.
inline constexpr int32_t kMaxGroups = RAGGEDMM_MAX_GROUPS;

// What the group sizes measure.
enum class Split : int32_t {
  kRows,   // consecutive rows of left and out
  kDepth,  // consecutive stretches of the reduction
  kSlabs,  // the leading rows of each group's own left and out
};

// The entries of the tables that describe lists.
struct ListedMatrix {
  void* data;
  int64_t row_stride;
  int64_t column_stride;
};

struct ListedShape {
  int32_t rows, columns, depth;
};

// A matrix for each group: a stride apart, or in a list. One that all groups share has a group stride of
// zero.
struct Matrix {
  void* data = nullptr;
  int64_t group_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  const ListedMatrix* list = nullptr;  // if not null, it replaces the fields above

  // What holds a group's elements. offset() and transposed() are for such a matrix, not for a list.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE Matrix of(int32_t group) const {
    return list == nullptr ? *this
                           : Matrix{list[group].data, 0, list[group].row_stride, list[group].column_stride};
  }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int64_t offset(int64_t group, int64_t row, int64_t column) const {
    return group * group_stride + row * row_stride + column * column_stride;
  }
  // Whether its rows are dense, and each starts on a 16-byte boundary.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool has_aligned_rows(DType dtype) const {
    constexpr int64_t kMaxPitch = int64_t{1} << 32;
    const int64_t pitch = row_stride * size_of(dtype);
    return reinterpret_cast<uintptr_t>(data) % 16 == 0 && column_stride == 1 && pitch > 0 &&
           pitch % 16 == 0 && pitch < kMaxPitch;
  }
  // The part from an element on. Without data, it stays so.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE Matrix moved(DType dtype, int64_t row, int64_t column) const {
    if (data == nullptr) return *this;
    return {static_cast<char*>(data) + offset(0, row, column) * size_of(dtype), group_stride, row_stride,
            column_stride};
  }
  [[nodiscard]] Matrix transposed() const { return {data, group_stride, column_stride, row_stride}; }
};

// The caller's offs or counts. Without data, every slab is full.
struct GroupSizes {
  const void* data = nullptr;
  int64_t stride = 0;
  bool is_int64 = false;
  bool cumulative = false;
  int32_t mapped_ids = 0;
  // Two forms for a product that leaves its blanks, has few rows, and should not look through every group.
  // Either has one value for each row. With `groups`, they are offsets, and those are their groups. With
  // `are_ids`, each is its own row's group, or no group; `groups` may then map the first `mapped_ids` to
  // those.
  const int32_t* groups = nullptr;
  bool are_ids = false;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int64_t operator[](int64_t group) const {
    return is_int64 ? static_cast<const int64_t*>(data)[group * stride]
                    : static_cast<const int32_t*>(data)[group * stride];
  }
};

// How many of the layer's rows belong to an expert, if a step has found that. Nothing writes the later ones.
struct UsedRows {
  int32_t* count = nullptr;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t among(int32_t rows) const {
    return count == nullptr ? rows : *count;
  }
};

struct Shape {
  Split split = Split::kRows;
  int32_t groups = 0;
  int32_t rows = 0;
  int32_t columns = 0;
  int32_t depth = 0;
  int32_t likely_rows = 0;  // if not zero, how many of the rows the planner should expect groups to own

  // The extent that the group sizes must stay within.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t split_extent() const {
    return split == Split::kDepth ? depth : rows;
  }
  [[nodiscard]] bool has_output() const {
    return rows > 0 && columns > 0 && (groups > 0 || split == Split::kRows);
  }
  [[nodiscard]] bool has_products() const { return has_output() && groups > 0 && depth > 0; }
};

struct Problem {
  Shape shape;
  GroupSizes sizes;
  Matrix left, right, out;
  Matrix bias;  // without data if there is none; its row stride is zero
  DType input_dtype = DType::kBFloat16;
  DType out_dtype = DType::kBFloat16;
  DType bias_dtype = DType::kBFloat16;
  // The matrix of a quantized operand holds its codes, and counts in bytes. The input dtype is then BF16.
  Format left_format = Format::kNone;
  Format right_format = Format::kNone;
  bool accumulate = false;
  bool leaves_blanks = false;  // rows that no group owns are not written
  // A fused product may have a second `right` and `bias`, of the same sizes and dtypes.
  bool has_up = false;
  Matrix up, up_bias;
  // If not null, each slab has its own sizes, and `shape` has the largest of each.
  const ListedShape* shapes = nullptr;
  float scale = 1;  // a power of two
  // Those of a quantized `right`, and its bytes, run along the columns: an input gradient.
  bool blocks_lie_across = false;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t rows_of(int32_t group) const {
    return shapes == nullptr ? shape.rows : shapes[group].rows;
  }
  [[nodiscard]] ListedShape shape_of(int32_t group) const {
    return shapes == nullptr ? ListedShape{shape.rows, shape.columns, shape.depth} : shapes[group];
  }
  [[nodiscard]] bool has_lists() const { return right.list != nullptr || out.list != nullptr; }

  // The sum of measure(sizes) over the slabs. Groups that share a dimension count as one slab.
  template <class Measure>
  [[nodiscard]] double sum_over_slabs(const Measure& measure) const {
    if (shapes == nullptr) return measure(shape_of(0)) * (shape.split == Split::kSlabs ? shape.groups : 1);
    double sum = 0;
    for (int32_t group = 0; group < shape.groups; ++group) sum += measure(shapes[group]);
    return sum;
  }

  // How many it takes if its groups fill the split dimension.
  [[nodiscard]] double multiplications() const {
    return (has_up ? 2 : 1) *
           sum_over_slabs([](const ListedShape& own) { return 1.0 * own.rows * own.columns * own.depth; });
  }
};

}  // namespace raggedmm
