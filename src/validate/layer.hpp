// A call of the experts layer after validation.
#pragma once

#include <cstdint>
#include <optional>

#include "core/steps.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/experts.hpp"
#include "validate/product.hpp"
#include "validate/route.hpp"

namespace raggedmm {

inline constexpr int32_t kAlignedColumns = 8;  // 16 bytes of any dtype

struct Gradients {
  Matrix out, x;
  PairValues router_weights;
  Experts experts;
  Matrix pre, activations;
};

// Without its formats, the rest is the default.
struct Recipe {
  // In a weight gradient, these are the formats of the gradient and of the input.
  Format rows = Format::kNone;
  Format weights = Format::kNone;
  Rounding rounding = Rounding::kDefault;
  bool has_fp8_weight_gradients = false;
  bool keeps_codes = false;

  [[nodiscard]] bool is_given() const { return rows != Format::kNone; }
  // Then a backward pass has casts of its own, with blocks down the weights' columns.
  [[nodiscard]] bool is_mx() const { return has_byte_scales(rows); }
};

// A tensor that is absent has no data, like one that is empty.
struct LayerRequest {
  // What all of its products share: the device, the tuning, the dtype, and the groups, with a row for each
  // pair that there is room for. The sizes are set only if the rows come sorted.
  Request products;
  bool is_sorted = false;
  int32_t tokens = 0;
  int32_t top_k = 0;
  int32_t hidden = 0;
  int32_t features = 0;
  int32_t capacity = 0;  // or zero
  Matrix x, out, pre;
  Scales x_scales;            // if x holds codes
  QuantizedMatrix pre_codes;  // in place of `pre`, if the recipe keeps codes
  Recipe recipe;
  Routing routing;  // only how pairs find their experts
  PairValues router_weights;
  Addend shared_output, addend;
  Experts experts;
  Experts buffers;  // only weights, to which their gradients are added
  Activation activation;
  raggedmm_gate_up_order order = RAGGEDMM_GATE_FIRST;
  bool weight_on_input = false;
  Format activation_format = Format::kNone;
  Matrix x_global_scale, activations_global_scale;  // with data if they are calibrated
  raggedmm_fusion fuse_gather = RAGGEDMM_FUSION_DEFAULT;
  raggedmm_fusion fuse_activation = RAGGEDMM_FUSION_DEFAULT;
  std::optional<Gradients> gradients;  // for a backward pass
  // For the whole block.
  std::optional<RouteRequest> route;
  Experts shared;

  // Once its experts, top_k, capacity and map are known.
  void set_tokens(int32_t count);

  [[nodiscard]] DType dtype() const { return products.problem.input_dtype; }
  [[nodiscard]] int32_t expert_count() const { return products.problem.shape.groups; }
  [[nodiscard]] int32_t pairs() const { return tokens * top_k; }
  [[nodiscard]] int32_t rows() const { return products.problem.shape.rows; }
  [[nodiscard]] bool has_ids() const { return !is_sorted && routing.slab_tokens == 0; }
  [[nodiscard]] bool has_two_tensors() const { return experts.up.weights.has_value(); }
  [[nodiscard]] bool holds_both_halves() const { return activation.is_gated() && !has_two_tensors(); }
  // The rows of each expert's gate_up, and of its up.
  [[nodiscard]] int32_t first_width() const { return holds_both_halves() ? 2 * features : features; }
  [[nodiscard]] int64_t pre_width() const { return (activation.is_gated() ? 2 : 1) * int64_t{features}; }
  // Where up's part of the pre-activations starts, if a product must read it, and how wide they then are.
  [[nodiscard]] int32_t aligned_up_column() const {
    return has_two_tensors() ? round_up(features, kAlignedColumns) : features;
  }
  [[nodiscard]] int64_t aligned_pre_width() const { return pre_width() - features + aligned_up_column(); }
  // Each adapter's narrow rows are kept to the right of the pre-activations. Null gives their end.
  [[nodiscard]] int64_t kept_column(const Projection* owner) const {
    auto column = round_up<int64_t>(pre_width(), kAlignedColumns);
    for (const Projection* each : experts.all()) {
      if (each == owner) break;
      column += round_up(each->adapter.rank(), kAlignedColumns);
    }
    return column;
  }
  [[nodiscard]] PairValues input_scale() const { return weight_on_input ? router_weights : PairValues{}; }
  [[nodiscard]] PairValues output_scale() const { return weight_on_input ? PairValues{} : router_weights; }
};

// It refers to the caller's tensor structs. `gradients` is null for a forward pass.
LayerRequest validate(const raggedmm_layer_args& args, const raggedmm_layer_gradients* gradients,
                      CallMemory& memory);

}  // namespace raggedmm
