#include "validate/route.hpp"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <limits>

#include "validate/pair_checks.hpp"

namespace raggedmm {
namespace {

using enum DType;

// `experts` is the tensor that has a row or a column for each.
RouteRule rule_of(const raggedmm_route_args& args, const Argument& experts, int dimension, int32_t tokens) {
  RouteRule rule{.experts = experts.extent(dimension),
                 .top_k = args.top_k,
                 .groups = args.groups == 0 ? 1 : args.groups,
                 .top_groups = args.top_groups == 0 ? 1 : args.top_groups,
                 .group_rank = args.group_rank == 0 ? 2 : args.group_rank,
                 .score = static_cast<Score>(checked_enum("score", args.score, RAGGEDMM_SQRT_SOFTPLUS)),
                 .normalizes = args.normalizes != 0};
  RAGGEDMM_REQUIRE(rule.experts >= 1 && rule.experts <= RAGGEDMM_MAX_ROUTED_EXPERTS,
                   "%s has shape %s, expected 1 to %d experts", experts.name().data(),
                   experts.shape_text().data(), RAGGEDMM_MAX_ROUTED_EXPERTS);
  RAGGEDMM_REQUIRE(rule.groups >= 1 && rule.experts % rule.groups == 0,
                   "groups is %d, expected a divisor of the %d experts", rule.groups, rule.experts);
  RAGGEDMM_REQUIRE(rule.top_groups >= 1 && rule.top_groups <= rule.groups,
                   "top_groups is %d, expected 1 to groups, %d", rule.top_groups, rule.groups);
  RAGGEDMM_REQUIRE(rule.group_rank >= 1, "group_rank is %d, expected a positive number", rule.group_rank);
  const int32_t size = rule.experts / rule.groups;
  rule.group_rank = std::min(rule.group_rank, size);
  RAGGEDMM_REQUIRE(rule.top_k >= 1 && rule.top_k <= rule.top_groups * size,
                   "top_k is %d, expected 1 to %d, the experts%s", rule.top_k, rule.top_groups * size,
                   rule.groups > 1 ? " of the top_groups that are chosen" : "");
  RAGGEDMM_REQUIRE(int64_t{tokens} * rule.top_k <= kMaxExtent,
                   "top_k is %d for %d tokens, expected at most %" PRId64 " pairs", rule.top_k, tokens,
                   kMaxExtent);
  RAGGEDMM_REQUIRE(std::abs(args.scale) <= std::numeric_limits<float>::max(),
                   "scale is %g, expected a finite number", args.scale);
  rule.scale = static_cast<float>(args.scale);
  return rule;
}

Values values_of(const Argument& tensor, std::initializer_list<int64_t> shape, const Argument& first) {
  tensor.require_shape(shape);
  tensor.require_dtype({kBFloat16, kFloat16, kFloat32});
  tensor.require_device_of(first);
  return {{tensor.data(), 0, tensor->rank == 2 ? tensor.stride(0) : 0, tensor.stride(-1)}, tensor.dtype()};
}

template <class Element>
Element* dense_data(const Argument& tensor, DType dtype, std::initializer_list<int64_t> shape,
                    const Argument& first) {
  tensor.require_shape(shape);
  require_dense(tensor, dtype);
  tensor.require_device_of(first);
  return static_cast<Element*>(tensor.data());
}

void read_choice(const raggedmm_route_args& args, const Argument& first, RouteStep& step,
                 Accesses& accesses) {
  const RouteRule& rule = step.rule;
  if (const Maybe bias = accesses.read(maybe("choice_bias", args.choice_bias, 1)))
    step.choice_bias = values_of(*bias, {rule.experts}, first);
  if (const Maybe ids = maybe("ids", args.ids, 2))
    step.ids = dense_data<int32_t>(accesses.write(*ids), kInt32, {step.tokens, rule.top_k}, first);
  if (const Maybe weights = maybe("weights", args.weights, 2))
    step.weights = dense_data<float>(accesses.write(*weights), kFloat32, {step.tokens, rule.top_k}, first);
  if (const Maybe counts = maybe("counts", args.counts, 1))
    step.counts = dense_data<int32_t>(accesses.write(*counts), kInt32, {rule.experts}, first);
}

}  // namespace

RouteRequest block_route(const raggedmm_route_args& args, const Argument& x, Accesses& accesses) {
  const Argument given("router", args.router, 2, 2);
  const Argument router = accesses.read(matrix_like("router", args.router, given.extent(0), x.extent(1), x));
  RouteRequest request{.step = {rule_of(args, router, 0, x.extent(0)), x.extent(0)},
                       .has_router = true,
                       .x = matrix_of(x),
                       .router = matrix_of(router),
                       .dtype = x.dtype(),
                       .hidden = x.extent(1)};
  RouteStep& step = request.step;
  RAGGEDMM_REQUIRE(args.logits_dtype >= 0 && args.logits_dtype <= RAGGEDMM_FLOAT32,
                   "logits_dtype is %" PRId64 ", expected that of BF16, FP16 or FP32", args.logits_dtype);
  if (args.logits_dtype != 0) step.kept.dtype = static_cast<DType>(args.logits_dtype);
  if (const Maybe logits = maybe("logits", args.logits, 2)) {
    logits->require_dtype({step.kept.dtype});
    step.kept = values_of(accesses.write(*logits), {step.tokens, step.rule.experts}, x);
  }
  if (const Maybe bias = accesses.read(maybe("router_bias", args.router_bias, 1)))
    step.bias = values_of(*bias, {step.rule.experts}, x);
  read_choice(args, x, step, accesses);
  return request;
}

RouteRequest validate(const raggedmm_route_args& args, CallMemory& memory) {
  RAGGEDMM_REQUIRE(args.ids != nullptr && args.weights != nullptr, "%s is NULL, expected a tensor",
                   args.ids == nullptr ? "ids" : "weights");
  Accesses accesses(memory);
  const bool has_router = args.x != nullptr || args.router != nullptr || args.router_bias != nullptr;
  const Argument first =
      accesses.read(has_router ? Argument("x", args.x, 2, 2) : Argument("logits", args.logits, 2, 2));
  require_operand(first);
  RouteRequest request;
  if (has_router) {
    request = block_route(args, first, accesses);
  } else {
    request.step = {
        rule_of(args, first, 1, first.extent(0)), first.extent(0), 1, {matrix_of(first), first.dtype()}};
    read_choice(args, first, request.step, accesses);
  }
  accesses.require_apart();
  return request;
}

RouteGradientStep route_gradient_step(const raggedmm_route_args& args, const raggedmm_tensor* grad_weights,
                                      const raggedmm_tensor* grad_logits, CallMemory& memory) {
  Accesses accesses(memory);
  const Argument logits = accesses.read(Argument("logits", args.logits, 2, 2));
  require_operand(logits);
  const int32_t tokens = logits.extent(0);
  const RouteRule rule = rule_of(args, logits, 1, tokens);
  const Argument grad = accesses.read(Argument("the weights' gradient", grad_weights, 2, 2));
  grad.require_dtype({kFloat32});
  const RouteGradientStep step{
      rule,
      tokens,
      {matrix_of(logits), logits.dtype()},
      dense_data<int32_t>(accesses.read(Argument("ids", args.ids, 2, 2)), kInt32, {tokens, rule.top_k},
                          logits),
      values_of(grad, {tokens, rule.top_k}, logits).matrix,
      values_of(accesses.write({"the logits' gradient", grad_logits, 2, 2}), {tokens, rule.experts}, logits)};
  accesses.require_apart();
  return step;
}

}  // namespace raggedmm
