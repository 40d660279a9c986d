// What only training gives the layer: kept pre-activations, gradients, and buffers for those.
#pragma once

#include "validate/layer.hpp"
#include "validate/pair_checks.hpp"

namespace raggedmm {

// Or their gradient.
// Before and after the experts are read.
void read_recipe(const raggedmm_layer_args& args, LayerRequest& layer);
void require_casts(const LayerRequest& layer);

Maybe router_weights_of(const char* name, const raggedmm_tensor* tensor, const LayerRequest& layer,
                        const Argument& x);

Argument read_preactivations(const raggedmm_tensor* given, const Argument& x, LayerRequest& layer);

// These add what they read to `outputs`. The second returns the one gradient that is an input.
Experts read_outputs(const raggedmm_experts* given, ExpertsRole role, const Argument& x,
                     const LayerRequest& layer, Outputs& outputs);
Argument read_gradients(const raggedmm_layer_gradients& given, const Argument& x, LayerRequest& layer,
                        Outputs& outputs);

}  // namespace raggedmm
