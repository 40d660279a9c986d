// The C entry points of the experts layer.
#include "api/status.hpp"
#include "layer/pass.hpp"
#include "layer/routing.hpp"
#include "raggedmm/raggedmm.h"
#include "runtime/backend.hpp"

namespace raggedmm::layer {
namespace {

auto walk_of(const LayerRequest& layer) {
  return [&layer](Chain& chain) {
    layer.gradients ? backward(layer, *layer.gradients, chain) : forward(layer, chain);
  };
}

LayerRequest request_of(const raggedmm_layer_args& args, const raggedmm_layer_gradients* gradients) {
  const auto whole = gradients != nullptr ? read_struct("gradients", gradients) : raggedmm_layer_gradients{};
  LayerRequest layer = validate(args, gradients != nullptr ? &whole : nullptr);
  if (layer.products.on_gpu) runtime::set_target(layer.products, runtime::target_of(layer.products.device));
  return layer;
}

runtime::Stream stream_of(const Request& products, const raggedmm_layer_args& args) {
  return {products.device, args.stream, products.tuning.max_sms};
}

raggedmm_plan plan_layer(const raggedmm_layer_args& args, const raggedmm_layer_gradients* gradients) {
  const LayerRequest layer = request_of(args, gradients);
  return public_plan(plan_chain(layer.products.on_gpu, stream_of(layer.products, args), walk_of(layer)));
}

void run_layer(const raggedmm_layer_args& args, const raggedmm_layer_gradients* gradients) {
  const LayerRequest layer = request_of(args, gradients);
  run_chain(layer.products.on_gpu, stream_of(layer.products, args), layer.products.workspace, walk_of(layer));
}

}  // namespace
}  // namespace raggedmm::layer

using raggedmm::status_of_call;
using raggedmm::status_of_plan;
namespace layer = raggedmm::layer;

raggedmm_status raggedmm_layer_plan(const raggedmm_layer_args* args,
                                    const raggedmm_layer_gradients* gradients, raggedmm_plan* plan) {
  return status_of_plan(args, plan, [&](const auto& whole) { return layer::plan_layer(whole, gradients); });
}

raggedmm_status raggedmm_moe_experts(const raggedmm_layer_args* args) {
  return status_of_call(args, [](const auto& whole) {
    RAGGEDMM_REQUIRE(whole.topk_ids != nullptr, "topk_ids is NULL, expected a tensor");
    layer::run_layer(whole, nullptr);
  });
}

raggedmm_status raggedmm_grouped_mlp(const raggedmm_layer_args* args) {
  return status_of_call(args, [](const auto& whole) {
    RAGGEDMM_REQUIRE(whole.topk_ids == nullptr, "topk_ids is given, expected offs or counts");
    layer::run_layer(whole, nullptr);
  });
}

raggedmm_status raggedmm_layer_backward(const raggedmm_layer_args* args,
                                        const raggedmm_layer_gradients* gradients) {
  return status_of_call(args, [&](const auto& whole) {
    RAGGEDMM_REQUIRE(gradients != nullptr, "gradients is NULL, expected a struct");
    layer::run_layer(whole, gradients);
  });
}

raggedmm_status raggedmm_dispatch_plan(const raggedmm_routing_args* args, raggedmm_plan* plan) {
  return status_of_plan(args, plan, layer::plan_dispatch);
}

raggedmm_status raggedmm_dispatch(const raggedmm_routing_args* args) {
  return status_of_call(args, layer::dispatch);
}

raggedmm_status raggedmm_combine(const raggedmm_routing_args* args) {
  return status_of_call(args, layer::combine);
}

raggedmm_status raggedmm_dot_pairs(const raggedmm_routing_args* args) {
  return status_of_call(args, layer::dot_pairs);
}
