#include "plan/operands.hpp"

#include <algorithm>
#include <utility>

namespace raggedmm::plan {
namespace {

using pipeline::Major;

struct Dimension {
  int64_t extent;
  int64_t stride;  // in elements

  // The stride of a dimension of one element means nothing, and may be anything.
  [[nodiscard]] int64_t stride_bytes(DType dtype) const {
    return extent == 1 ? kTmaAlignment : stride * size_of(dtype);
  }
  [[nodiscard]] bool is_dense() const { return extent == 1 || stride == 1; }
  [[nodiscard]] bool is_steppable(DType dtype) const { return is_tma_stride(stride_bytes(dtype)); }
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

  [[nodiscard]] TensorMapSpec spec(int box_lines, int line_bytes = pipeline::kSwizzleBytes) const {
    const auto to_unsigned = [](int64_t value) { return static_cast<uint64_t>(value); };
    const int64_t span = inner.extent + (outer.extent - 1) * outer.stride + (slabs.extent - 1) * slabs.stride;
    return {.base = base,
            .bytes_spanned = to_unsigned(span * size_of(dtype)),
            .extents = {to_unsigned(inner.extent), to_unsigned(outer.extent), to_unsigned(slabs.extent)},
            .strides = {to_unsigned(outer.stride_bytes(dtype)), to_unsigned(slabs.stride_bytes(dtype))},
            .box = {static_cast<uint32_t>(line_bytes / size_of(dtype)), static_cast<uint32_t>(box_lines), 1},
            .rank = 3,
            .dtype = dtype,
            .swizzle_bytes = line_bytes};
  }
};

Layout tma_layout(const Matrix& matrix, DType dtype, int64_t rows, int64_t columns, int64_t slabs) {
  return {matrix.data,
          dtype,
          {columns, matrix.column_stride},
          {rows, matrix.row_stride},
          {slabs, matrix.group_stride}};
}

// As a small tensor, it gets the driver workaround that any matrix of the list may need. It is never read.
Layout pattern_layout(DType dtype) {
  alignas(kTmaAlignment) static constexpr char kSomewhere = 0;
  return {&kSomewhere, dtype, {pipeline::kBlockDepth, 1}, {1, 0}, {1, 0}};
}

// How many matrices have a layout of their own.
int32_t count_of(const Problem& problem, const Matrix& matrix) {
  return matrix.list == nullptr ? 1 : problem.shape.groups;
}

Layout out_layout(const Problem& problem, int32_t index) {
  const ListedShape own = problem.shape_of(index);
  const bool has_slabs = problem.out.list == nullptr && problem.shape.split != Split::kRows;
  return tma_layout(problem.out.of(index), problem.out_dtype, own.rows, own.columns,
                    has_slabs ? problem.shape.groups : 1);
}

const Matrix& operand_of(const Problem& problem, Side side) {
  if (side == Side::kUp) return problem.up;
  return side == Side::kLeft ? problem.left : problem.right;
}

Format format_of(const Problem& problem, Side side) {
  return side == Side::kLeft ? problem.left_format : problem.right_format;
}

DType dtype_of(const Problem& problem, Side side) {
  return format_of(problem, side) == Format::kNone ? problem.input_dtype : DType::kUInt8;
}

Layout operand_layout(const Problem& problem, Side side, Major major, int32_t index) {
  ListedShape own = problem.shape_of(index);
  if (problem.sizes.are_ids && problem.left.row_stride == 0) own.rows = 1;  // one token, for every row
  int32_t& along_blocks = problem.blocks_lie_across ? own.columns : own.depth;
  along_blocks = code_bytes(format_of(problem, side), along_blocks);
  const Split split = problem.shape.split;
  const bool is_left = side == Side::kLeft;
  const bool has_slabs = operand_of(problem, side).list == nullptr &&
                         (is_left ? split == Split::kSlabs : split != Split::kDepth);
  const Matrix matrix = operand_of(problem, side).of(index);
  Layout layout = tma_layout(matrix, dtype_of(problem, side), is_left ? own.rows : own.depth,
                             is_left ? own.depth : own.columns, has_slabs ? problem.shape.groups : 1);
  if (is_left != (major == Major::kK)) std::swap(layout.inner, layout.outer);
  return layout;
}

bool splits_values(const Problem& problem) {
  return problem.shape.split == Split::kDepth && problem.right_format == Format::kNone;
}

// How many of an operand's matrices, from the first on, TMA can read in one way.
int32_t readable_count(const Problem& problem, Side side, Major major) {
  // A box must start on a 16-byte boundary, so the groups cannot split the contiguous dimension. Codes are
  // read in whole blocks.
  const Split split = problem.shape.split;
  if (major == Major::kK ? splits_values(problem) : split == Split::kRows && side == Side::kLeft) return -1;
  const Major of_codes = side != Side::kLeft && problem.blocks_lie_across ? Major::kMN : Major::kK;
  if (major != of_codes && problem.right_format != Format::kNone) return -1;
  const int32_t count = count_of(problem, operand_of(problem, side));
  if (!problem.shape.has_products()) return count;
  const ListedMatrix* list = operand_of(problem, side).list;
  for (int32_t i = 0; i < count; ++i) {
    // Most of a list differ from its first only in their addresses.
    if (i > 0 && problem.shapes == nullptr && list[i].row_stride == list->row_stride &&
        list[i].column_stride == list->column_stride &&
        reinterpret_cast<uintptr_t>(list[i].data) % kTmaAlignment == 0) {
      continue;
    }
    const ListedShape own = problem.shape_of(i);
    if (own.rows > 0 && own.columns > 0 && own.depth > 0 &&
        !operand_layout(problem, side, major, i).suits_tma())
      return i;
  }
  return count;
}

bool can_store(const Layout& layout) {
  // A row that ends inside a 16-byte piece is scattered, so that nothing depends on how TMA clips that piece.
  return layout.inner.extent == 0 || layout.outer.extent == 0 ||
         (layout.suits_tma() && layout.inner.extent * size_of(layout.dtype) % kTmaAlignment == 0 &&
          layout.outer.stride_bytes(layout.dtype) < pipeline::kClipWrapStride);
}

}  // namespace

bool is_readable(const Problem& problem, Side side, Major major) {
  return readable_count(problem, side, major) == count_of(problem, operand_of(problem, side));
}

std::optional<Major> major_of(const Problem& problem, Side side) {
  for (const Major major : {Major::kK, Major::kMN}) {
    if (is_readable(problem, side, major)) return major;
  }
  return std::nullopt;
}

int32_t first_unreadable(const Problem& problem, Side side) {
  const int32_t first =
      std::max(readable_count(problem, side, Major::kK), readable_count(problem, side, Major::kMN));
  return first < count_of(problem, operand_of(problem, side)) ? std::max(first, 0) : 0;
}

TensorMapSpec operand_map_spec(const Problem& problem, Side side, const pipeline::Geometry& geometry) {
  const bool is_left = side == Side::kLeft;
  const Major major = is_left ? geometry.left : geometry.right;
  const int left_lines = major == Major::kK ? geometry.left_box_rows() : pipeline::kBlockDepth;
  const bool is_list = operand_of(problem, side).list != nullptr;
  const Layout layout =
      is_list ? pattern_layout(dtype_of(problem, side)) : operand_layout(problem, side, major, 0);
  TensorMapSpec spec =
      is_left ? layout.spec(left_lines) : layout.spec(geometry.strip_lines(), geometry.strip_line_bytes());
  if (splits_values(problem)) {  // see pipeline::Params
    spec.extents[2] = spec.extents[1];
    spec.strides[1] = spec.strides[0];
  }
  return spec;
}

TensorMapSpec weights_map_spec(const Problem& problem, Side side, int box_lines) {
  return operand_layout(problem, side, Major::kK, 0).spec(box_lines);
}

TensorMapSpec low_rank_map_spec(const Problem& part, Side side, const pipeline::Geometry& geometry) {
  if (side == Side::kLeft) return operand_map_spec(part, side, geometry);
  return operand_layout(part, side, geometry.right, 0).spec(pipeline::kStripColumns);
}

namespace {

ScaleLayout scale_layout_of(const Scales& weights, const Problem& problem) {
  const Shape& shape = problem.shape;
  const int32_t along_blocks = problem.blocks_lie_across ? shape.columns : shape.depth;
  if (has_fp32_scales(weights.format) || weights.format == Format::kNone || !shape.has_products())
    return ScaleLayout::kAligned;
  ScaleLayout found = ScaleLayout::kAligned;
  for (int32_t group = 0; group < (weights.blocks.list == nullptr ? 1 : shape.groups); ++group) {
    const Matrix own = weights.blocks.of(group);
    if (is_integer(weights.format)) {
      const bool is_dense = own.column_stride == 1 &&
                            (!weights.has_zero_points() || weights.zero_points.of(group).column_stride == 1);
      if (!is_dense && along_blocks >> weights.block_bits > 1) return ScaleLayout::kUnreadable;
      continue;
    }
    if (own.column_stride != 1 && along_blocks > block_columns(weights.format))
      return ScaleLayout::kUnreadable;
    if ((reinterpret_cast<uintptr_t>(own.data) | own.group_stride | own.row_stride) % sizeof(uint32_t) != 0)
      found = ScaleLayout::kSkewed;
  }
  return found == ScaleLayout::kSkewed && weights.is_prepared ? ScaleLayout::kUnreadable : found;
}

}  // namespace

ScaleLayout scale_layout_of(const Request& request) {
  return std::max(scale_layout_of(request.scales.right, request.problem),
                  scale_layout_of(request.scales.up, request.problem));
}

pipeline::StorePath store_path_of(const Problem& problem) {
  if (!problem.shape.has_output()) return pipeline::StorePath::kScatter;
  for (int32_t i = 0; i < count_of(problem, problem.out); ++i) {
    if (!can_store(out_layout(problem, i))) return pipeline::StorePath::kScatter;
  }
  if (problem.out_dtype == DType::kFloat32) {
    return problem.accumulate ? pipeline::StorePath::kFp32Add : pipeline::StorePath::kFp32;
  }
  // TMA would round the sum before adding it, and then round again.
  return problem.accumulate ? pipeline::StorePath::kScatter : pipeline::StorePath::k16Bit;
}

TensorMapSpec out_map_spec(const Problem& problem, int box_rows) {
  const Layout layout =
      problem.out.list != nullptr ? pattern_layout(problem.out_dtype) : out_layout(problem, 0);
  TensorMapSpec spec = layout.spec(box_rows);
  const uint64_t pitch = spec.strides[0];
  spec.rank = 5;
  spec.extents = {spec.extents[0], pipeline::kClipExtent, spec.extents[1] + 1, pipeline::kClipExtent + 1,
                  spec.extents[2]};
  spec.strides = {pitch, pitch, pipeline::kClipWrapStride - pitch, spec.strides[1]};
  spec.box = {spec.box[0], spec.box[1], 1, 1, 1};
  return spec;
}

}  // namespace raggedmm::plan
