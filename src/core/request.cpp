#include "core/request.hpp"

#include <cinttypes>
#include <optional>
#include <utility>

#include "core/schedule.hpp"
#include "core/tensor_checks.hpp"

namespace raggedmm {
namespace {

// Blank slabs double the number of segments, which must fit in 32 bits.
constexpr int32_t kMaxGroups = 1 << 29;

Matrix matrix_of(const Argument& tensor) {
  return {tensor->data, tensor->rank == 3 ? tensor.stride(0) : 0, tensor.stride(-2), tensor.stride(-1)};
}

// out^T = right^T * left^T
void transpose(Request& request) {
  Problem& problem = request.problem;
  std::swap(problem.shape.rows, problem.shape.columns);
  problem.left = std::exchange(problem.right, problem.left.transposed()).transposed();
  problem.out = problem.out.transposed();
  request.transposed = true;
}

std::optional<Argument> sizes_argument(const raggedmm_grouped_mm_args& args, const Argument& a, Split split) {
  RAGGEDMM_REQUIRE(args.offs == nullptr || args.counts == nullptr,
                   "offs and counts are both given, expected one of them");
  if (split == Split::kSlabs) {
    RAGGEDMM_REQUIRE(args.offs == nullptr,
                     "offs is given with a 3-D mat_a and a 3-D mat_b, expected counts or neither");
    if (args.counts == nullptr) return std::nullopt;
  }
  RAGGEDMM_REQUIRE(args.offs != nullptr || args.counts != nullptr,
                   "offs and counts are both missing, expected one of them when mat_a or mat_b is 2-D");
  const Argument sizes =
      args.offs != nullptr ? Argument("offs", args.offs, 1, 1) : Argument("counts", args.counts, 1, 1);
  sizes.require_dtype({DType::kInt32, DType::kInt64});
  if (sizes->memory != RAGGEDMM_BY_VALUE) sizes.require_device_of(a);
  return sizes;
}

// Sizes in host memory are refused here. Those on a GPU are clamped there, by the same rule.
void require_valid_sizes(const Problem& problem, const char* name) {
  const SpanRule rule{problem.shape.split_extent(), problem.sizes.cumulative};
  int32_t end = 0;
  for (int32_t group = 0; group < problem.shape.groups; ++group) {
    const int32_t begin = problem.shape.split == Split::kSlabs ? 0 : end;
    const int64_t value = problem.sizes[group];
    end = rule.extend(begin, rule.clamp(value));
    RAGGEDMM_REQUIRE(rule.honours(value, begin, end), "%s[%d] is %" PRId64 ", expected %d to %d", name, group,
                     value, rule.cumulative ? begin : 0, rule.cumulative ? rule.limit : rule.limit - begin);
  }
}

raggedmm_tuning checked_tuning(const raggedmm_tuning* pointer) {
  if (pointer == nullptr) return {};
  const raggedmm_tuning& tuning = require_sized("tuning", pointer);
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

void require_matching_operands(const Argument& a, const Argument& b) {
  a.require_dtype({DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  RAGGEDMM_REQUIRE(a->memory != RAGGEDMM_BY_VALUE, "mat_a is on %s, expected a CPU or a CUDA device",
                   a.device_text().data());
  b.require_dtype({a.dtype()});
  b.require_device_of(a);
  RAGGEDMM_REQUIRE(b.extent(-2) == a.extent(-1),
                   "mat_b has shape %s, expected %d rows to match mat_a of shape %s", b.shape_text().data(),
                   a.extent(-1), a.shape_text().data());
  RAGGEDMM_REQUIRE(a->rank == 2 || b->rank == 2 || a.extent(0) == b.extent(0),
                   "mat_b has shape %s, expected %d groups to match mat_a of shape %s", b.shape_text().data(),
                   a.extent(0), a.shape_text().data());
}

Split split_of(const Argument& a, const Argument& b) {
  if (a->rank != b->rank) return Split::kRows;
  return a->rank == 2 ? Split::kDepth : Split::kSlabs;
}

int32_t group_count(const Argument& a, const Argument& b, const std::optional<Argument>& sizes) {
  const Argument& stacked = a->rank == 3 ? a : b;
  const Argument& counted = stacked->rank == 2 && sizes ? *sizes : stacked;
  RAGGEDMM_REQUIRE(counted.extent(0) <= kMaxGroups, "%s has shape %s, expected at most %d groups",
                   counted.name(), counted.shape_text().data(), kMaxGroups);
  return counted.extent(0);
}

void require_fitting_out(const Argument& out, const Argument& a, const Argument& b, const Shape& shape) {
  if (shape.split == Split::kRows) {
    out.require_shape({shape.rows, shape.columns});
  } else {
    out.require_shape({shape.groups, shape.rows, shape.columns});
  }
  out.require_dtype({a.dtype(), DType::kFloat32});
  out.require_device_of(a);
  out.require_distinct_elements();
  out.require_apart_from(a);
  out.require_apart_from(b);
}

}  // namespace

Request validate(const raggedmm_grouped_mm_args& args) {
  const Argument a("mat_a", args.mat_a, 2, 3);
  const Argument b("mat_b", args.mat_b, 2, 3);
  require_matching_operands(a, b);
  const Split split = split_of(a, b);
  const std::optional<Argument> sizes = sizes_argument(args, a, split);
  const Shape shape{split, group_count(a, b, sizes), a.extent(-2), b.extent(-1), a.extent(-1)};
  const Argument out("out", args.out, 2, 3);
  require_fitting_out(out, a, b, shape);

  Request request{.problem = {.shape = shape,
                              .left = matrix_of(a),
                              .right = matrix_of(b),
                              .out = matrix_of(out),
                              .input_dtype = a.dtype(),
                              .out_dtype = out.dtype(),
                              .accumulate = args.accumulate != 0},
                  .tuning = checked_tuning(args.tuning),
                  .on_gpu = a->memory == RAGGEDMM_CUDA,
                  .device = a->device};
  Problem& problem = request.problem;

  // Groups that split the columns of mat_b split the rows of the transposed product. A column-major output
  // is faster transposed too, where neither counts nor a bias tell the rows from the columns.
  const bool splits_columns = a->rank == 3 && b->rank == 2;
  const bool is_symmetric = args.bias == nullptr && (split == Split::kDepth || !sizes);
  if (splits_columns || (is_symmetric && out.stride(-2) == 1 && out.stride(-1) != 1)) transpose(request);

  if (sizes) {
    sizes->require_shape({shape.groups});
    out.require_apart_from(*sizes);
    problem.sizes = {(*sizes)->data, sizes->stride(0), sizes->dtype() == DType::kInt64, args.offs != nullptr};
    request.sizes_by_value = (*sizes)->memory == RAGGEDMM_BY_VALUE;
    if (request.sizes_by_value || !request.on_gpu) require_valid_sizes(problem, sizes->name());
  }
  if (args.bias != nullptr) {
    const Argument bias("bias", args.bias, 2, 2);
    bias.require_shape({shape.groups, problem.shape.columns});
    bias.require_dtype({a.dtype(), DType::kFloat32});
    bias.require_device_of(a);
    out.require_apart_from(bias);
    problem.bias = {bias->data, bias.stride(0), 0, bias.stride(1)};
    problem.bias_dtype = bias.dtype();
  }
  return request;
}

}  // namespace raggedmm
