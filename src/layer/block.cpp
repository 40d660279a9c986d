// For a few tokens the block adds one or two launches to the layer, in whose products a shared expert's ride:
//
//   router's product and route -> sort -> gate_up and activation -> down -> combine
#include "layer/block.hpp"

#include <algorithm>

#include "core/failure.hpp"
#include "layer/forward.hpp"
#include "plan/router.hpp"
#include "plan/variant_choice.hpp"

namespace raggedmm::layer {
namespace {

Matrix readable(const Matrix& matrix, int32_t rows, const RouteRequest& request, Executor& executor) {
  if (matrix.data == nullptr || matrix.has_aligned_rows(request.dtype)) return matrix;
  const Matrix copy = executor.new_matrix(rows, request.hidden, request.dtype);
  executor.add(CopyStep{1, rows, request.hidden, matrix, copy, request.dtype, request.dtype});
  return copy;
}

// Each part of the reduction is a slab, with its own FP32 result.
void multiply_in_parts(const RouteRequest& request, Request product, const Matrix& weights, int32_t columns,
                       const Matrix& out, Executor& executor) {
  const int32_t depth = request.hidden / request.step.parts;
  product.problem = {.shape = {Split::kSlabs, request.step.parts, request.step.tokens, columns, depth},
                     .left = {request.x.data, depth, request.x.row_stride, request.x.column_stride},
                     .right = {weights.data, depth, weights.column_stride, weights.row_stride},
                     .out = out,
                     .input_dtype = request.dtype,
                     .out_dtype = DType::kFloat32};
  const Unreadable found = executor.multiply(product);
  RAGGEDMM_REQUIRE(!found.left && !found.right, "the router's rows are too long, expected under 2^32 bytes");
}

// It takes every token, as one group of sorted rows.
LayerRequest shared_expert(const LayerRequest& routed, const QuantizedMatrix& tokens, const Matrix& out) {
  LayerRequest shared{
      .products = routed.products,
      .is_sorted = true,
      .top_k = 1,
      .hidden = routed.hidden,
      .features = routed.shared.features(),
      .x = routed.x,
      .out = out,
      .routing = {.experts = 1},
      .experts = routed.shared,
      .activation = routed.activation,
      .order = routed.shared.up.weights ? RAGGEDMM_GATE_FIRST : routed.order,
      .activation_format = routed.shared.down.is_quantized() ? routed.activation_format : Format::kNone,
      .fuse_activation = routed.fuse_activation};
  Shape& shape = shared.products.problem.shape;
  shape = {.groups = 1};
  shared.set_tokens(routed.tokens);
  shared.products.is_independent = true;
  // Beside small groups it takes their kernel, and so their launches.
  const Shape& beside = routed.products.problem.shape;
  if (plan::streams_weights(beside))
    shape.likely_rows = std::min(ceil_div(plan::likely_rows(beside), std::max(beside.groups, 1)), shape.rows);
  // The routed experts' scale of a whole tensor may leave out some of its tokens.
  if (shared.activation_format != Format::kNone && tokens.scales.format == shared.activation_format &&
      !has_tensor_scale(tokens.scales.format) && !shared.experts.has_adapters()) {
    shared.x = tokens.codes;
    shared.x_scales = tokens.scales;
  }
  return shared;
}

}  // namespace

RouteStep route(RouteRequest request, const Request& products, Executor& executor) {
  RouteStep& step = request.step;
  const int64_t pairs = int64_t{step.tokens} * step.rule.top_k;
  if (step.ids == nullptr) step.ids = executor.new_array<int32_t>(pairs);
  if (step.weights == nullptr) step.weights = executor.new_array<float>(pairs);
  if (!request.has_router || step.tokens == 0) {
    executor.add(step);
    return step;
  }
  step.parts = plan::router_parts(request.hidden);
  step.logits.matrix = executor.new_matrix(step.tokens, step.rule.experts, DType::kFloat32, step.parts);
  if (request.gate.data != nullptr) {
    step.gate_logits = executor.new_matrix(step.tokens, 1, DType::kFloat32, step.parts);
    step.gates = executor.new_array<float>(step.tokens);
  }
  if (products.on_gpu) {
    request.x = readable(request.x, step.tokens, request, executor);
    request.router = readable(request.router, step.rule.experts, request, executor);
    request.gate = readable(request.gate, 1, request, executor);
  }
  if (RouterStep few{step, request.x, request.router, request.gate, request.dtype,
                     request.hidden / step.parts};
      plan::cut_router(few, products)) {
    executor.add(few);
    if (few.routes) return step;
    step.are_counts_clear = true;
  } else {
    multiply_in_parts(request, products, request.router, step.rule.experts, step.logits.matrix, executor);
    if (request.gate.data != nullptr)
      multiply_in_parts(request, products, request.gate, 1, step.gate_logits, executor);
  }
  executor.add(step);
  return step;
}

void block(const LayerRequest& given, const RouteRequest& request, Executor& executor) {
  const RouteStep step = route(request, given.products, executor);
  LayerRequest layer = given;
  layer.routing.ids = {step.ids, layer.top_k, 1, DType::kInt32};
  layer.router_weights = {step.weights, layer.top_k, 1};
  Forward routed(layer, executor);
  routed.find_activations();
  if (!layer.shared.down.weights) {
    routed.project_down();
    routed.combine(layer.shared_output);
    return;
  }
  const LayerRequest expert = shared_expert(layer, routed.quantized_tokens(),
                                            executor.new_matrix(layer.tokens, layer.hidden, layer.dtype()));
  Forward shared(expert, executor);
  shared.find_activations();
  routed.project_down();
  shared.project_down();
  routed.combine({expert.out, {step.gates, 1, 1}});
}

}  // namespace raggedmm::layer
