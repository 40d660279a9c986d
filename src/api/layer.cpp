// The C entry points of the router, the experts layer, the whole block, and the layer's first and last steps.
#include <algorithm>

#include "api/status.hpp"
#include "layer/block.hpp"
#include "layer/forward.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/routing.hpp"

namespace raggedmm {
namespace {

void describe_layer(const raggedmm_layer_args& args, const raggedmm_layer_gradients* gradients,
                    Executor& executor) {
  const auto whole = gradients != nullptr ? read_struct("gradients", gradients) : raggedmm_layer_gradients{};
  LayerRequest request = validate(args, gradients != nullptr ? &whole : nullptr, executor.memory());
  executor.run_beside(request.products, args.stream);
  request.gradients ? layer::backward(request, *request.gradients, executor)
                    : layer::forward(request, executor);
}

// The kernels change with the batch, and so a smaller one may need more.
size_t most_workspace_bytes(const raggedmm_layer_args& args) {
  const Planning planning;
  Executor checks;
  LayerRequest request = validate(args, nullptr, checks.memory());
  checks.run_beside(request.products, args.stream);
  size_t most = 0;
  for (int32_t tokens = request.tokens; tokens >= 0; --tokens) {
    Executor executor;
    request.set_tokens(tokens);
    executor.run_beside(request.products, args.stream);
    layer::forward(request, executor);
    most = std::max(most, executor.plan().workspace_bytes);
  }
  return most;
}

void describe_route(const raggedmm_route_args& args, Executor& executor) {
  const RouteRequest request = validate(args, executor.memory());
  const raggedmm_tensor& first = request.has_router ? *args.x : *args.logits;
  Request products{.on_gpu = is_on_gpu(first), .device = first.device};
  executor.run_beside(products, args.stream);
  layer::route(request, products, executor);
}

void describe_dispatch(const raggedmm_routing_args& args, Executor& executor) {
  const SortStep step = dispatch_step(args, executor.memory());
  executor.run_beside(*args.tokens, args.stream);
  args.topk_ids != nullptr ? executor.add(step) : executor.add(step.gather);
}

template <auto kStepOf>
void describe_step(const raggedmm_routing_args& args, Executor& executor) {
  const auto step = kStepOf(args, executor.memory());
  executor.run_beside(*args.tokens, args.stream);
  executor.add(step);
}

}  // namespace
}  // namespace raggedmm

using namespace raggedmm;

raggedmm_status raggedmm_route_plan(const raggedmm_route_args* args, raggedmm_plan* plan) {
  return plan_call(args, plan, describe_route);
}

raggedmm_status raggedmm_route(const raggedmm_route_args* args) { return run_call(args, describe_route); }

raggedmm_status raggedmm_route_backward(const raggedmm_route_args* args, const raggedmm_tensor* grad_weights,
                                        const raggedmm_tensor* grad_logits) {
  return run_call(args, [&](const auto& whole, Executor& executor) {
    const RouteGradientStep step = route_gradient_step(whole, grad_weights, grad_logits, executor.memory());
    executor.run_beside(*whole.logits, whole.stream);
    executor.add(step);
  });
}

raggedmm_status raggedmm_layer_plan(const raggedmm_layer_args* args,
                                    const raggedmm_layer_gradients* gradients, raggedmm_plan* plan) {
  return plan_call(
      args, plan, [&](const auto& whole, Executor& executor) { describe_layer(whole, gradients, executor); });
}

raggedmm_status raggedmm_layer_workspace_bytes(const raggedmm_layer_args* args, size_t* bytes) {
  return status_of([&] {
    RAGGEDMM_REQUIRE(bytes != nullptr, "bytes is NULL, expected a place for a size");
    *bytes = most_workspace_bytes(read_struct("args", args));
  });
}

raggedmm_status raggedmm_moe_block(const raggedmm_layer_args* args) {
  return run_call(args, [](const auto& whole, Executor& executor) {
    RAGGEDMM_REQUIRE(whole.route != nullptr, "route is NULL, expected a struct");
    describe_layer(whole, nullptr, executor);
  });
}

raggedmm_status raggedmm_moe_experts(const raggedmm_layer_args* args) {
  return run_call(args, [](const auto& whole, Executor& executor) {
    RAGGEDMM_REQUIRE(whole.topk_ids != nullptr, "topk_ids is NULL, expected a tensor");
    describe_layer(whole, nullptr, executor);
  });
}

raggedmm_status raggedmm_grouped_mlp(const raggedmm_layer_args* args) {
  return run_call(args, [](const auto& whole, Executor& executor) {
    RAGGEDMM_REQUIRE(whole.topk_ids == nullptr && whole.route == nullptr,
                     "%s is given, expected offs or counts", whole.route != nullptr ? "route" : "topk_ids");
    describe_layer(whole, nullptr, executor);
  });
}

raggedmm_status raggedmm_layer_backward(const raggedmm_layer_args* args,
                                        const raggedmm_layer_gradients* gradients) {
  return run_call(args, [&](const auto& whole, Executor& executor) {
    RAGGEDMM_REQUIRE(gradients != nullptr, "gradients is NULL, expected a struct");
    describe_layer(whole, gradients, executor);
  });
}

raggedmm_status raggedmm_dispatch_plan(const raggedmm_routing_args* args, raggedmm_plan* plan) {
  return plan_call(args, plan, describe_dispatch);
}

raggedmm_status raggedmm_dispatch(const raggedmm_routing_args* args) {
  return run_call(args, describe_dispatch);
}

raggedmm_status raggedmm_combine(const raggedmm_routing_args* args) {
  return run_call(args, describe_step<combine_step>);
}

raggedmm_status raggedmm_dot_pairs(const raggedmm_routing_args* args) {
  return run_call(args, describe_step<dot_step>);
}
