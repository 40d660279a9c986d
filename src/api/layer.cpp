// The C entry points of the experts layer.
#include "api/status.hpp"
#include "layer/pass.hpp"
#include "layer/routing.hpp"
#include "raggedmm/raggedmm.h"
#include "runtime/backend.hpp"

namespace raggedmm::layer {
namespace {

raggedmm_layer_args read_args(const raggedmm_layer_args* args) {
  return read_grown("args", args, offsetof(raggedmm_layer_args, activation_format));
}

auto walk_of(const LayerRequest& layer) {
  return [&layer](Chain& chain) {
    layer.gradients ? backward(layer, *layer.gradients, chain) : forward(layer, chain);
  };
}

LayerRequest request_of(const raggedmm_layer_args& args, const raggedmm_layer_gradients* gradients) {
  LayerRequest layer = validate(args, gradients);
  if (layer.products.on_gpu) runtime::set_target(layer.products, runtime::target_of(layer.products.device));
  return layer;
}

void run_layer(const raggedmm_layer_args& args, const raggedmm_layer_gradients* gradients) {
  const LayerRequest layer = request_of(args, gradients);
  run_chain(layer.products.on_gpu, layer.products.device, args, walk_of(layer));
}

}  // namespace
}  // namespace raggedmm::layer

using raggedmm::require_sized;
using raggedmm::status_of;
namespace layer = raggedmm::layer;

raggedmm_status raggedmm_layer_plan(const raggedmm_layer_args* args,
                                    const raggedmm_layer_gradients* gradients, raggedmm_plan* plan) {
  return status_of([&] {
    require_sized("plan", plan);
    if (gradients != nullptr) require_sized("gradients", gradients);
    const layer::LayerRequest request = layer::request_of(layer::read_args(args), gradients);
    *plan = layer::public_plan(
        layer::plan_chain(request.products.on_gpu, request.products.device, layer::walk_of(request)));
  });
}

raggedmm_status raggedmm_moe_experts(const raggedmm_layer_args* args) {
  return status_of([&] {
    const raggedmm_layer_args whole = layer::read_args(args);
    RAGGEDMM_REQUIRE(whole.topk_ids != nullptr, "topk_ids is NULL, expected a tensor");
    layer::run_layer(whole, nullptr);
  });
}

raggedmm_status raggedmm_grouped_mlp(const raggedmm_layer_args* args) {
  return status_of([&] {
    const raggedmm_layer_args whole = layer::read_args(args);
    RAGGEDMM_REQUIRE(whole.topk_ids == nullptr, "topk_ids is given, expected offs or counts");
    layer::run_layer(whole, nullptr);
  });
}

raggedmm_status raggedmm_layer_backward(const raggedmm_layer_args* args,
                                        const raggedmm_layer_gradients* gradients) {
  return status_of([&] { layer::run_layer(layer::read_args(args), &require_sized("gradients", gradients)); });
}

raggedmm_status raggedmm_dispatch_plan(const raggedmm_routing_args* args, raggedmm_plan* plan) {
  return status_of([&] { require_sized("plan", plan) = layer::plan_dispatch(require_sized("args", args)); });
}

raggedmm_status raggedmm_dispatch(const raggedmm_routing_args* args) {
  return status_of([&] { layer::dispatch(require_sized("args", args)); });
}

raggedmm_status raggedmm_combine(const raggedmm_routing_args* args) {
  return status_of([&] { layer::combine(require_sized("args", args)); });
}

raggedmm_status raggedmm_dot_pairs(const raggedmm_routing_args* args) {
  return status_of([&] { layer::dot_pairs(require_sized("args", args)); });
}
