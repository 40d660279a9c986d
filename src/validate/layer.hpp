// A call of the experts layer after validation.
#pragma once

#include <cstdint>
#include <optional>

#include "core/steps.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/product.hpp"
#include "validate/scale_checks.hpp"
#include "validate/tensor_lists.hpp"

namespace raggedmm {

// Weights and their bias, or the gradients of those. Either may be absent.
struct Projection {
  std::optional<Stack> weights;
  std::optional<Argument> bias;
  StackScales scales;

  [[nodiscard]] bool is_quantized() const { return scales.format() != Format::kNone; }
};

struct Experts {
  Projection gate_up, up, down;
};

struct Gradients {
  Matrix out, x;
  PairValues router_weights;
  Experts experts;
};

// A tensor that is absent has no data, like one that is empty.
struct LayerRequest {
  // What all of its products share: the device, the tuning, the dtype, and the groups, with a row for each
  // pair. The sizes are set only if the rows come sorted.
  Request products;
  bool is_sorted = false;
  int32_t tokens = 0;
  int32_t top_k = 0;
  int32_t hidden = 0;
  int32_t features = 0;
  Matrix x, out, pre;
  PairValues ids, router_weights;
  Experts experts;
  Activation activation;
  raggedmm_gate_up_order order = RAGGEDMM_GATE_FIRST;
  bool weight_on_input = false;
  Format activation_format = Format::kNone;
  raggedmm_fusion fuse_gather = RAGGEDMM_FUSION_DEFAULT;
  raggedmm_fusion fuse_activation = RAGGEDMM_FUSION_DEFAULT;
  std::optional<Gradients> gradients;  // for a backward pass

  [[nodiscard]] DType dtype() const { return products.problem.input_dtype; }
  [[nodiscard]] int32_t expert_count() const { return products.problem.shape.groups; }
  [[nodiscard]] int32_t pairs() const { return tokens * top_k; }
  [[nodiscard]] bool has_two_tensors() const { return experts.up.weights.has_value(); }
  // The rows of each expert's gate_up, and of its up.
  [[nodiscard]] int32_t first_width() const {
    return activation.is_gated() && !has_two_tensors() ? 2 * features : features;
  }
  [[nodiscard]] PairValues input_scale() const { return weight_on_input ? router_weights : PairValues{}; }
  [[nodiscard]] PairValues output_scale() const { return weight_on_input ? PairValues{} : router_weights; }
};

// It refers to the caller's tensor structs. `gradients` is null for a forward pass.
LayerRequest validate(const raggedmm_layer_args& args, const raggedmm_layer_gradients* gradients,
                      CallMemory& memory);

// What the routing functions check too.
PairValues pair_values_of(const Argument& tensor);
void require_ids(const Argument& ids, const Argument& tokens);
void require_router_weights(const Argument& weights, const Argument& tokens);

}  // namespace raggedmm
