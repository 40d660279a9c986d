#include "validate/product.hpp"

#include <cinttypes>
#include <optional>
#include <utility>

#include "core/schedule.hpp"
#include "validate/scale_checks.hpp"
#include "validate/sized_structs.hpp"
#include "validate/tensor_lists.hpp"

namespace raggedmm {
namespace {

Argument sizes_argument(const raggedmm_tensor* offs, const raggedmm_tensor* counts, const Argument& rows) {
  RAGGEDMM_REQUIRE(offs == nullptr || counts == nullptr,
                   "offs and counts are both given, expected one of them");
  RAGGEDMM_REQUIRE(offs != nullptr || counts != nullptr,
                   "offs and counts are both missing, expected one of them");
  const Argument sizes = offs != nullptr ? Argument("offs", offs, 1, 1) : Argument("counts", counts, 1, 1);
  sizes.require_dtype({DType::kInt32, DType::kInt64});
  if (sizes->memory != RAGGEDMM_BY_VALUE) sizes.require_device_of(rows);
  return sizes;
}

std::optional<Argument> sizes_argument(const raggedmm_grouped_mm_args& args, const Argument& a, Split split) {
  if (args.offs == nullptr && args.counts == nullptr) {
    RAGGEDMM_REQUIRE(split == Split::kSlabs,
                     "offs and counts are both missing, expected one of them when mat_a or mat_b is 2-D");
    return std::nullopt;
  }
  const Argument sizes = sizes_argument(args.offs, args.counts, a);
  RAGGEDMM_REQUIRE(split != Split::kSlabs || args.offs == nullptr,
                   "offs is given with a 3-D mat_a and a 3-D mat_b, expected counts or neither");
  return sizes;
}

// Sizes in host memory are refused here. Those on a GPU are clamped there, by the same rule.
void require_valid_sizes(const Problem& problem, const Argument& sizes) {
  const SpanRule rule{problem.shape.split_extent(), problem.sizes.cumulative};
  const bool needs_padding = problem.shape.split == Split::kDepth && has_byte_scales(problem.left_format);
  int32_t end = 0;
  for (int32_t group = 0; group < problem.shape.groups; ++group) {
    const int32_t begin = problem.shape.split == Split::kSlabs ? 0 : end;
    const int64_t value = problem.sizes[group];
    end = rule.extend(begin, rule.clamp(value));
    RAGGEDMM_REQUIRE(rule.honours(value, begin, end), "%s[%d] is %" PRId64 ", expected %d to %d",
                     sizes.name().data(), group, value, rule.cumulative ? begin : 0,
                     rule.cumulative ? rule.limit : rule.limit - begin);
    RAGGEDMM_REQUIRE(!needs_padding || end % kFp8Block == 0,
                     "%s[%d] is %" PRId64
                     ", expected a multiple of 128 where groups split an mxfp8 reduction",
                     sizes.name().data(), group, value);
  }
}

void set_sizes(const Argument& sizes, bool cumulative, Request& request) {
  Problem& problem = request.problem;
  sizes.require_shape({problem.shape.groups});
  problem.sizes = {sizes.data(), sizes.stride(0), sizes.dtype() == DType::kInt64, cumulative};
  request.sizes_by_value = sizes->memory == RAGGEDMM_BY_VALUE;
  if ((request.sizes_by_value || !request.on_gpu) && sizes.has_memory()) require_valid_sizes(problem, sizes);
}

Split split_of(const Argument& a, const Stack& b) {
  RAGGEDMM_REQUIRE(!b.is_list() || a->rank == 2,
                   "mat_a has shape %s, expected 2 dimensions when mat_b is a list", a.shape_text().data());
  if (a->rank != b.rank()) return Split::kRows;
  return a->rank == 2 ? Split::kDepth : Split::kSlabs;
}

int32_t group_count(const Argument& a, const Stack& b, const std::optional<Argument>& sizes) {
  int32_t groups = sizes ? sizes->extent(0) : 0;
  if (b.rank() == 3) groups = b.groups();
  if (a->rank == 3) groups = a.extent(0);
  require_group_count(groups);
  return groups;
}

void require_fitting_out(const Stack& out, const Argument& a, DType dtype, const Shape& shape) {
  if (out.is_list()) {
    RAGGEDMM_REQUIRE(shape.split == Split::kDepth,
                     "out is a list, expected a tensor unless mat_a and mat_b are 2-D");
    RAGGEDMM_REQUIRE(out.groups() == shape.groups, "out has %d tensors, expected %d, one for each group",
                     out.groups(), shape.groups);
  }
  if (out.is_list() || shape.split == Split::kRows) {
    out.first().require_shape({shape.rows, shape.columns});
  } else {
    out.first().require_shape({shape.groups, shape.rows, shape.columns});
  }
  out.first().require_dtype({dtype, DType::kFloat32});
  out.first().require_device_of(a);
}

// Checks the operands of a quantized product against each other, and returns their scales.
std::pair<StackScales, StackScales> read_scales(const raggedmm_grouped_mm_args& args, const Argument& a,
                                                const Stack& b) {
  require_on_a_device(a);
  const Format left = format_of("scales_a", args.scales_a);
  const Format right = format_of("scales_b", args.scales_b);
  const bool are_alike =
      has_weight_gradient(left) && has_weight_gradient(right) && scale_dtype(left) == scale_dtype(right);
  if (a->rank == 3 || b.rank() == 3 || !are_alike) {
    require_multipliable("mat_a", left, a.dtype(), "mat_b", right);
    RAGGEDMM_REQUIRE(b.rank() == 3,
                     "mat_b is quantized and has shape %s, expected 3 dimensions or a list, unless both "
                     "operands are 2-D and in fp8_1x128 or fp8_128x128, or both in mxfp8",
                     b.first().shape_text().data());
  }
  b.first().require_device_of(a);
  const StackScales of_a({"scales_a", "mat_a's scale", "mat_a's global_scale", "mat_a's zero_point"},
                         args.scales_a, {"mat_a", args.mat_a, 0}, false);
  const StackScales of_b({"scales_b", "mat_b's scale", "mat_b's global_scale", "mat_b's zero_point"},
                         args.scales_b, b, true);
  const int64_t depth_a = of_a.elements_in(a.extent(-1));
  const int64_t depth_b =
      of_b.blocks_lie_across() ? b.first().extent(-2) : of_b.elements_in(b.first().extent(-2));
  RAGGEDMM_REQUIRE(
      !of_b.blocks_lie_across() || left == Format::kNone || (has_square_blocks(right) && b.rank() == 3),
      "mat_a is %s and mat_b's blocks lie across the reduction, expected bfloat16, or a 3-D mat_b in "
      "fp8_128x128",
      name_of(of_a.format()));
  RAGGEDMM_REQUIRE(depth_a == depth_b,
                   "mat_b has a reduction of %" PRId64 " elements, expected the %" PRId64 " of mat_a",
                   depth_b, depth_a);
  RAGGEDMM_REQUIRE(a->rank == 2 || a.extent(0) == b.groups(), "mat_b has %d groups, expected the %d of mat_a",
                   b.groups(), a.extent(0));
  of_a.require_global_scale_for(b.groups());
  of_b.require_global_scale_for(b.groups());
  return {of_a, of_b};
}

}  // namespace

raggedmm_tuning checked_tuning(const raggedmm_tuning* pointer) {
  if (pointer == nullptr) return {};
  const raggedmm_tuning tuning = read_struct("tuning", pointer);
  const auto require_up_to = [](const char* field, int32_t value, int32_t most) {
    RAGGEDMM_REQUIRE(value >= 0 && value <= most, "tuning.%s is %d, expected 0 to %d", field, value, most);
  };
  require_up_to("max_sms", tuning.max_sms, INT32_MAX);
  require_up_to("schedule", tuning.schedule, RAGGEDMM_SCHEDULE_DYNAMIC);
  require_up_to("band", tuning.band, INT32_MAX);
  require_up_to("l2_promotion_a", tuning.l2_promotion_a, RAGGEDMM_L2_PROMOTION_256);
  require_up_to("l2_promotion_b", tuning.l2_promotion_b, RAGGEDMM_L2_PROMOTION_256);
  require_up_to("eviction_a", tuning.eviction_a, RAGGEDMM_EVICT_LAST);
  require_up_to("eviction_b", tuning.eviction_b, RAGGEDMM_EVICT_LAST);
  require_up_to("eviction_out", tuning.eviction_out, RAGGEDMM_EVICT_LAST);
  return tuning;
}

Argument read_sizes(const raggedmm_tensor* offs, const raggedmm_tensor* counts, const Argument& rows,
                    Request& request) {
  const Argument sizes = sizes_argument(offs, counts, rows);
  set_sizes(sizes, offs != nullptr, request);
  return sizes;
}

Request validate(const raggedmm_grouped_mm_args& args, CallMemory& memory) {
  const Argument a("mat_a", args.mat_a, 2, 3);
  const Stack b("mat_b", args.mat_b, args.mat_b_count);
  const bool is_quantized = args.scales_a != nullptr || args.scales_b != nullptr;
  if (!is_quantized) {
    require_operand(a);
    require_matching_operands(a, b.first());
  }
  b.require_alike();
  const auto [scales_a, scales_b] =
      is_quantized ? read_scales(args, a, b) : std::pair<StackScales, StackScales>{};
  const DType dtype = args.scales_a != nullptr ? DType::kBFloat16 : a.dtype();
  const Split split = split_of(a, b);
  const std::optional<Argument> sizes = sizes_argument(args, a, split);
  const int32_t columns = b.first().extent(-1);
  const Shape shape{
      split, group_count(a, b, sizes), a.extent(-2),
      scales_b.blocks_lie_across() ? static_cast<int32_t>(scales_b.elements_in(columns)) : columns,
      static_cast<int32_t>(scales_a.elements_in(a.extent(-1)))};
  const Stack out("out", args.out, args.out_count);
  require_fitting_out(out, a, dtype, shape);
  out.require_alike();

  // Groups that split the columns of mat_b split the rows of the transposed product. A column-major output
  // is faster transposed too, where neither counts nor a bias tell the rows from the columns.
  const bool splits_columns = a->rank == 3 && b.rank() == 2;
  const bool is_symmetric = args.bias == nullptr && (split == Split::kDepth || (!is_quantized && !sizes));
  const bool transposed = splits_columns || (is_symmetric && out.first().is_column_major());
  Request request{.problem = {.shape = shape,
                              .left = matrix_of(a),
                              .right = b.matrix(memory.arena, transposed),
                              .out = out.matrix(memory.arena, transposed),
                              .input_dtype = dtype,
                              .out_dtype = out.first().dtype(),
                              .accumulate = args.accumulate != 0,
                              .blocks_lie_across = scales_b.blocks_lie_across()},
                  .tuning = checked_tuning(args.tuning),
                  .on_gpu = a.is_on_gpu(),
                  .device = a->device,
                  .transposed = transposed};
  Problem& problem = request.problem;
  request.set_scales(scales_a.scales(memory.arena), scales_b.scales(memory.arena));
  if (transposed) {  // out^T = mat_b^T * mat_a^T
    std::swap(problem.shape.rows, problem.shape.columns);
    problem.left = std::exchange(problem.right, problem.left.transposed());
    request.set_scales(scales_b.scales(memory.arena), scales_a.scales(memory.arena));
  }

  Outputs outputs(memory);
  out.for_each([&](const Argument& each) { outputs.add(each); });
  outputs.require_apart_from_each_other();
  outputs.require_apart_from(a);
  const auto require_apart = [&](const Argument& each) { outputs.require_apart_from(each); };
  b.for_each(require_apart);
  scales_a.for_each(require_apart);
  scales_b.for_each(require_apart);
  if (sizes) {
    outputs.require_apart_from(*sizes);
    set_sizes(*sizes, args.offs != nullptr, request);
  }
  if (args.bias != nullptr) {
    const Argument bias("bias", args.bias, 2, 2);
    bias.require_shape({shape.groups, problem.shape.columns});
    bias.require_dtype({dtype, DType::kFloat32});
    bias.require_device_of(a);
    outputs.require_apart_from(bias);
    problem.bias = {bias.data(), bias.stride(0), 0, bias.stride(1)};
    problem.bias_dtype = bias.dtype();
  }
  return request;
}

}  // namespace raggedmm
