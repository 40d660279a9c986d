#include "runtime/operands.hpp"

namespace raggedmm::runtime {
namespace {

using sm90::Major;

struct Dimension {
  int64_t extent;
  int64_t stride;  // in elements

  // The stride of a dimension of one element means nothing, and may be anything.
  [[nodiscard]] int64_t stride_bytes(DType dtype) const {
    return extent == 1 ? kTmaAlignment : stride * size_of(dtype);
  }
  [[nodiscard]] bool is_dense() const { return extent == 1 || stride == 1; }
  [[nodiscard]] bool is_steppable(DType dtype) const {
    const int64_t bytes = stride_bytes(dtype);
    return bytes > 0 && bytes % kTmaAlignment == 0 && bytes < kTmaStrideLimit;
  }
};

// A tensor as TMA wants it, innermost dimension first.
struct Layout {
  const void* base;
  DType dtype;
  Dimension inner, outer, slabs;

  [[nodiscard]] bool suits_tma() const {
    return reinterpret_cast<uintptr_t>(base) % kTmaAlignment == 0 && inner.is_dense() &&
           outer.is_steppable(dtype) && slabs.is_steppable(dtype);
  }

  [[nodiscard]] TensorMapSpec spec(int box_lines) const {
    const auto to_unsigned = [](int64_t value) { return static_cast<uint64_t>(value); };
    const int64_t span = inner.extent + (outer.extent - 1) * outer.stride + (slabs.extent - 1) * slabs.stride;
    return {.base = base,
            .bytes_spanned = to_unsigned(span * size_of(dtype)),
            .extents = {to_unsigned(inner.extent), to_unsigned(outer.extent), to_unsigned(slabs.extent)},
            .strides = {to_unsigned(outer.stride_bytes(dtype)), to_unsigned(slabs.stride_bytes(dtype))},
            .box = {static_cast<uint32_t>(sm90::kSwizzleBytes / size_of(dtype)),
                    static_cast<uint32_t>(box_lines), 1},
            .rank = 3,
            .dtype = dtype,
            .swizzle_bytes = sm90::kSwizzleBytes};
  }
};

Layout layout_of(const Matrix& matrix, DType dtype, int64_t rows, int64_t columns, int64_t slabs) {
  return {matrix.data,
          dtype,
          {columns, matrix.column_stride},
          {rows, matrix.row_stride},
          {slabs, matrix.group_stride}};
}

Layout out_layout(const Problem& problem) {
  const Shape& shape = problem.shape;
  return layout_of(problem.out, problem.out_dtype, shape.rows, shape.columns,
                   shape.split == Split::kRows ? 1 : shape.groups);
}

Layout operand_layout(const Matrix& matrix, DType dtype, int64_t lines, int64_t depth, int64_t slabs,
                      Major major) {
  return major == Major::kK ? layout_of(matrix, dtype, lines, depth, slabs)
                            : layout_of(matrix.transposed(), dtype, depth, lines, slabs);
}

}  // namespace

Operand::Operand(const Problem& problem, const Matrix& lines_by_depth, int64_t lines, bool has_slabs,
                 bool lines_are_split)
    : matrix_(lines_by_depth),
      dtype_(problem.input_dtype),
      lines_(lines),
      depth_(problem.shape.depth),
      slabs_(has_slabs ? problem.shape.groups : 1),
      lines_are_split_(lines_are_split),
      depth_is_split_(problem.shape.split == Split::kDepth),
      is_read_(problem.shape.has_products()) {}

Operand Operand::left_of(const Problem& problem) {
  const Shape& shape = problem.shape;
  return {problem, problem.left, shape.rows, shape.split == Split::kSlabs, shape.split == Split::kRows};
}

Operand Operand::right_of(const Problem& problem) {
  const Shape& shape = problem.shape;
  return {problem, problem.right.transposed(), shape.columns, shape.split != Split::kDepth, false};
}

// A box must start on a 16-byte boundary, so the groups cannot split the contiguous dimension.
bool Operand::is_readable_as(Major major) const {
  if (major == Major::kK ? depth_is_split_ : lines_are_split_) return false;
  return !is_read_ || operand_layout(matrix_, dtype_, lines_, depth_, slabs_, major).suits_tma();
}

std::optional<Major> Operand::major() const {
  if (is_readable_as(Major::kK)) return Major::kK;
  if (is_readable_as(Major::kMN)) return Major::kMN;
  return std::nullopt;
}

TensorMapSpec Operand::map_spec(Major major, int box_lines) const {
  TensorMapSpec spec = operand_layout(matrix_, dtype_, lines_, depth_, slabs_, major)
                           .spec(major == Major::kK ? box_lines : sm90::kBlockDepth);
  if (depth_is_split_) {  // see sm90::Params
    spec.extents[2] = spec.extents[1];
    spec.strides[1] = spec.strides[0];
  }
  return spec;
}

sm90::StorePath store_path_of(const Problem& problem) {
  if (!problem.shape.has_output()) return sm90::StorePath::kScatter;
  const Layout layout = out_layout(problem);
  // A row that ends inside a 16-byte piece is scattered, so that nothing depends on how TMA clips that piece.
  const bool suits_tma = layout.suits_tma() &&
                         layout.inner.extent * size_of(layout.dtype) % kTmaAlignment == 0 &&
                         layout.outer.stride_bytes(layout.dtype) < sm90::kClipWrapStride;
  if (!suits_tma) return sm90::StorePath::kScatter;
  if (problem.out_dtype == DType::kFloat32) {
    return problem.accumulate ? sm90::StorePath::kWideAdd : sm90::StorePath::kWide;
  }
  // TMA would round the sum before adding it, and then round again.
  return problem.accumulate ? sm90::StorePath::kScatter : sm90::StorePath::kNarrow;
}

TensorMapSpec out_map_spec(const Problem& problem, int box_rows) {
  TensorMapSpec spec = out_layout(problem).spec(box_rows);
  const uint64_t pitch = spec.strides[0];
  spec.rank = 5;
  spec.extents = {spec.extents[0], sm90::kClipExtent, spec.extents[1] + 1, sm90::kClipExtent + 1,
                  spec.extents[2]};
  spec.strides = {pitch, pitch, sm90::kClipWrapStride - pitch, spec.strides[1]};
  spec.box = {spec.box[0], spec.box[1], 1, 1, 1};
  return spec;
}

}  // namespace raggedmm::runtime
