// The C entry points of the experts layer, and of its first and last steps.
#include "api/status.hpp"
#include "layer/pass.hpp"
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

raggedmm_status raggedmm_layer_plan(const raggedmm_layer_args* args,
                                    const raggedmm_layer_gradients* gradients, raggedmm_plan* plan) {
  return plan_call(
      args, plan, [&](const auto& whole, Executor& executor) { describe_layer(whole, gradients, executor); });
}

raggedmm_status raggedmm_moe_experts(const raggedmm_layer_args* args) {
  return run_call(args, [](const auto& whole, Executor& executor) {
    RAGGEDMM_REQUIRE(whole.topk_ids != nullptr, "topk_ids is NULL, expected a tensor");
    describe_layer(whole, nullptr, executor);
  });
}

raggedmm_status raggedmm_grouped_mlp(const raggedmm_layer_args* args) {
  return run_call(args, [](const auto& whole, Executor& executor) {
    RAGGEDMM_REQUIRE(whole.topk_ids == nullptr, "topk_ids is given, expected offs or counts");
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
