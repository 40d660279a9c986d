#include "validate/layer.hpp"

#include <array>
#include <cinttypes>
#include <cmath>

#include "validate/sized_structs.hpp"

namespace raggedmm {
namespace {

using Maybe = std::optional<Argument>;

Maybe maybe(const char* name, const raggedmm_tensor* tensor, int rank) {
  return tensor == nullptr ? std::nullopt : Maybe(std::in_place, name, tensor, rank, rank);
}

template <class Enum>
Enum checked_enum(const char* name, int32_t value, Enum last) {
  RAGGEDMM_REQUIRE(value >= 0 && value <= last, "%s is %d, expected 0 to %d", name, value, last);
  return static_cast<Enum>(value);
}

Activation activation_of(const raggedmm_layer_args& args) {
  const ActivationRow& row = kActivations[checked_enum("activation", args.activation, kActivationCount - 1)];
  RAGGEDMM_REQUIRE(args.alpha == 0 || row.takes_alpha, "alpha is %g, expected none for %s", args.alpha,
                   row.name);
  RAGGEDMM_REQUIRE(args.limit == 0 || row.takes_limit, "limit is %g, expected none for %s", args.limit,
                   row.name);
  RAGGEDMM_REQUIRE(std::isfinite(args.alpha), "alpha is %g, expected a finite number", args.alpha);
  RAGGEDMM_REQUIRE(args.limit >= 0, "limit is %g, expected a positive number", args.limit);
  Activation activation = row.defaults;
  if (args.alpha != 0) activation.alpha = args.alpha;
  if (args.limit != 0) activation.limit = args.limit;
  if (args.limit != 0 && activation.formula.curve == Curve::kSilu) activation.formula.curve = Curve::kSigmoid;
  return activation;
}

using Names = std::array<const char*, 6>;
constexpr Names kNames = {"gate_up", "gate_up_bias", "up", "up_bias", "down", "down_bias"};
constexpr Names kGradientNames = {"gate_up's gradient", "gate_up_bias's gradient", "up's gradient",
                                  "up_bias's gradient", "down's gradient",         "down_bias's gradient"};

constexpr std::array<ScaleNames, 3> kScaleNames = {
    {{"gate_up_scales", "gate_up's scale", "gate_up's global_scale"},
     {"up_scales", "up's scale", "up's global_scale"},
     {"down_scales", "down's scale", "down's global_scale"}}};

Experts experts_of(const char* name, const raggedmm_experts* given, const Names& names,
                   bool may_be_quantized) {
  const raggedmm_experts experts = read_struct(name, given);
  const auto projection = [&](size_t index, const raggedmm_tensor* weights, int64_t count,
                              const raggedmm_tensor* bias, const raggedmm_scales* scales) {
    Projection result{.bias = maybe(names[2 * index + 1], bias, 2)};
    if (weights == nullptr) return result;
    RAGGEDMM_REQUIRE(scales == nullptr || may_be_quantized,
                     "%s is quantized, expected a dequantized copy for a backward pass", names[2 * index]);
    result.scales = {kScaleNames[index], scales, result.weights.emplace(names[2 * index], weights, count, 3),
                     false};
    return result;
  };
  return {projection(0, experts.gate_up, experts.gate_up_count, experts.gate_up_bias, experts.gate_up_scales),
          projection(1, experts.up, experts.up_count, experts.up_bias, experts.up_scales),
          projection(2, experts.down, experts.down_count, experts.down_bias, experts.down_scales)};
}

// Calls visit(tensor) for every weight, bias and scale.
template <class Visitor>
void for_each_tensor(const Experts& experts, const Visitor& visit) {
  for (const Projection* projection : {&experts.gate_up, &experts.up, &experts.down}) {
    if (projection->weights) projection->weights->for_each(visit);
    if (projection->bias) visit(*projection->bias);
    projection->scales.for_each(visit);
  }
}

const char* hint_for(const Projection& projection, const Argument& weights, int32_t columns) {
  if (has_nibbles(projection.scales.format())) return ". A byte of 4-bit weights counts as two columns";
  return weights.extent(-2) == columns && !projection.is_quantized()
             ? ". Pass transposed weights as a transposed view"
             : "";
}

// `sides` names the rows and the columns. E and I are those of `down`, and H is that of `x`.
void require_fitting(const Projection& projection, const char* sides, int64_t rows, int32_t columns,
                     const Argument& x, const Stack& down) {
  if (const auto& weights = projection.weights) {
    const Argument& first = weights->first();
    if (!projection.is_quantized()) first.require_dtype({x.dtype()});
    first.require_device_of(x);
    RAGGEDMM_REQUIRE(first.extent(-2) == rows && projection.scales.elements_in(first.extent(-1)) == columns,
                     "%s has shape %s, expected each expert's to be [%s] = [%" PRId64
                     ", %d], with x of shape %s and %s of shape %s%s",
                     first.name().data(), first.shape_text().data(), sides, rows, columns,
                     x.shape_text().data(), down.first().name().data(), down.first().shape_text().data(),
                     hint_for(projection, first, columns));
    RAGGEDMM_REQUIRE(weights->groups() == down.groups(), "%s is one of %d experts, expected %d, as in down",
                     first.name().data(), weights->groups(), down.groups());
    weights->require_alike();
    projection.scales.require_global_scale_for(down.groups());
  }
  if (projection.bias) {
    projection.bias->require_shape({down.groups(), rows});
    projection.bias->require_dtype({x.dtype(), DType::kFloat32});
    projection.bias->require_device_of(x);
  }
}

void require_fitting(const Experts& experts, const LayerRequest& layer, const Argument& x,
                     const Stack& down) {
  const bool holds_both = layer.activation.is_gated() && !layer.has_two_tensors();
  require_fitting(experts.down, "H, I", layer.hidden, layer.features, x, down);
  require_fitting(experts.gate_up, holds_both ? "2I, H" : "I, H",
                  (holds_both ? 2 : 1) * int64_t{layer.features}, layer.hidden, x, down);
  require_fitting(experts.up, "I, H", layer.features, layer.hidden, x, down);
}

void require_formats(const LayerRequest& layer) {
  for (const Projection* each : {&layer.experts.gate_up, &layer.experts.up, &layer.experts.down}) {
    if (!each->weights) continue;
    const char* name = each->weights->name();
    require_multipliable("x", Format::kNone, layer.dtype(), name, each->scales.format());
    require_multipliable("activation_format", layer.activation_format, layer.dtype(), name,
                         each->scales.format());
  }
}

void read_experts(const raggedmm_layer_args& args, const Argument& x, bool is_backward, LayerRequest& layer) {
  layer.experts = experts_of("experts", args.experts, kNames, !is_backward);
  const auto& [gate_up, up, down] = layer.experts;
  RAGGEDMM_REQUIRE(gate_up.weights.has_value(), "gate_up is NULL, expected a tensor");
  if (!down.weights) fail(RAGGEDMM_INVALID_ARGUMENT, "down is NULL, expected a tensor");
  RAGGEDMM_REQUIRE(!up.weights || layer.activation.is_gated(),
                   "up is given, expected none for an activation that has no gate");
  RAGGEDMM_REQUIRE(!up.bias || up.weights, "up_bias is given without up, expected it in gate_up_bias");
  RAGGEDMM_REQUIRE(layer.order == RAGGEDMM_GATE_FIRST || (layer.activation.is_gated() && !up.weights),
                   "gate_up_order is not the default, expected that unless gate_up holds both halves");
  require_group_count(down.weights->groups(), "experts");
  require_formats(layer);
  layer.features = static_cast<int32_t>(down.scales.elements_in(down.weights->first().extent(-1)));
  layer.products.problem.shape.groups = down.weights->groups();
  require_fitting(layer.experts, layer, x, *down.weights);
  if (gate_up.bias && up.bias) up.bias->require_dtype({gate_up.bias->dtype()});
}

// Returns topk_ids, offs or counts.
Argument read_groups(const raggedmm_layer_args& args, const Argument& x, LayerRequest& layer) {
  Shape& shape = layer.products.problem.shape;
  layer.is_sorted = args.topk_ids == nullptr;
  if (layer.is_sorted) {
    layer.top_k = 1;
    shape.rows = layer.tokens;
    return read_sizes(args.offs, args.counts, x, layer.products);
  }
  RAGGEDMM_REQUIRE(args.offs == nullptr && args.counts == nullptr,
                   "topk_ids is given with offs or counts, expected one of them");
  const Argument ids("topk_ids", args.topk_ids, 2, 2);
  require_ids(ids, x);
  layer.ids = pair_values_of(ids);
  layer.top_k = ids.extent(1);
  shape.rows = layer.pairs();
  return ids;
}

Maybe router_weights_of(const char* name, const raggedmm_tensor* tensor, const LayerRequest& layer,
                        const Argument& x) {
  const Maybe weights = maybe(name, tensor, layer.is_sorted ? 1 : 2);
  if (!weights) return weights;
  require_router_weights(*weights, x);
  if (layer.is_sorted) {
    weights->require_shape({layer.tokens});
  } else {
    weights->require_shape({layer.tokens, layer.top_k});
  }
  return weights;
}

Argument matrix_like(const char* name, const raggedmm_tensor* tensor, int64_t rows, int64_t columns,
                     const Argument& x) {
  const Argument matrix(name, tensor, 2, 2);
  matrix.require_shape({rows, columns});
  matrix.require_dtype({x.dtype()});
  matrix.require_device_of(x);
  return matrix;
}

void require_owners(const Projection& gradients, const Projection& owners) {
  const auto refuse = [](const Argument& gradient) {
    fail(RAGGEDMM_INVALID_ARGUMENT, "%s is asked for, expected NULL, as the layer has no such tensor",
         gradient.name().data());
  };
  if (gradients.weights && !owners.weights) refuse(gradients.weights->first());
  if (gradients.bias && !owners.bias) refuse(*gradients.bias);
}

// Adds the gradients that are asked for to `outputs`, and returns the one that is read.
Argument read_gradients(const raggedmm_layer_gradients& given, const Argument& x, LayerRequest& layer,
                        Outputs& outputs) {
  Gradients& gradients = layer.gradients.emplace();
  const Argument out = matrix_like("out's gradient", given.out, layer.tokens, layer.hidden, x);
  gradients.out = matrix_of(out);
  if (given.x != nullptr) {
    const Argument grad_x = matrix_like("x's gradient", given.x, layer.tokens, layer.hidden, x);
    gradients.x = matrix_of(grad_x);
    outputs.add(grad_x);
  }
  if (const Maybe weights =
          router_weights_of("the router weights' gradient", given.router_weights, layer, x)) {
    gradients.router_weights = pair_values_of(*weights);
    outputs.add(*weights);
  }
  if (given.experts != nullptr && layer.experts.down.weights) {
    gradients.experts = experts_of("the experts' gradients", given.experts, kGradientNames, false);
    require_owners(gradients.experts.gate_up, layer.experts.gate_up);
    require_owners(gradients.experts.up, layer.experts.up);
    require_owners(gradients.experts.down, layer.experts.down);
    require_fitting(gradients.experts, layer, x, *layer.experts.down.weights);
    for_each_tensor(gradients.experts, [&](const Argument& each) { outputs.add(each); });
  }
  return out;
}

}  // namespace

PairValues pair_values_of(const Argument& tensor) {
  return {tensor.data(), tensor.stride(0), tensor.stride(-1), tensor.dtype()};
}

void require_ids(const Argument& ids, const Argument& tokens) {
  ids.require_dtype({DType::kInt32, DType::kInt64});
  ids.require_device_of(tokens);
  ids.require_shape({tokens.extent(0), ids.extent(1)});
  RAGGEDMM_REQUIRE(int64_t{ids.extent(0)} * ids.extent(1) <= kMaxExtent,
                   "%s has shape %s, expected at most %" PRId64 " elements", ids.name().data(),
                   ids.shape_text().data(), kMaxExtent);
}

void require_router_weights(const Argument& weights, const Argument& tokens) {
  weights.require_dtype({tokens.dtype(), DType::kFloat32});
  weights.require_device_of(tokens);
}

LayerRequest validate(const raggedmm_layer_args& args, const raggedmm_layer_gradients* gradients,
                      CallMemory& memory) {
  const Argument x("x", args.x, 2, 2);
  require_operand(x);
  LayerRequest layer{
      .products = {.problem = {.input_dtype = x.dtype(), .out_dtype = x.dtype()},
                   .tuning = checked_tuning(args.tuning),
                   .on_gpu = x.is_on_gpu(),
                   .device = x->device,
                   .may_skip_variant = true},
      .tokens = x.extent(0),
      .hidden = x.extent(1),
      .x = matrix_of(x),
      .activation = activation_of(args),
      .order = checked_enum("gate_up_order", args.gate_up_order, RAGGEDMM_INTERLEAVED),
      .weight_on_input = args.weight_on_input != 0,
      .activation_format = args.activation_format == 0 || gradients != nullptr
                               ? Format::kNone
                               : checked_format("activation_format", args.activation_format),
      .fuse_gather = checked_enum("fuse_gather", args.fuse_gather, RAGGEDMM_DO_NOT_FUSE),
      .fuse_activation = checked_enum("fuse_activation", args.fuse_activation, RAGGEDMM_DO_NOT_FUSE)};
  read_experts(args, x, gradients != nullptr, layer);
  const Argument groups = read_groups(args, x, layer);
  const Maybe weights =
      router_weights_of(layer.is_sorted ? "row_weights" : "topk_weights", args.router_weights, layer, x);
  if (weights) layer.router_weights = pair_values_of(*weights);
  Maybe pre;
  if (args.preactivations != nullptr || gradients != nullptr) {
    const int64_t width = (layer.activation.is_gated() ? 2 : 1) * int64_t{layer.features};
    pre = matrix_like("preactivations", args.preactivations, layer.pairs(), width, x);
    layer.pre = matrix_of(*pre);
    RAGGEDMM_REQUIRE(width <= 1 || layer.pairs() == 0 || layer.pre.column_stride == 1,
                     "preactivations has strides %s, expected dense rows", pre->strides_text().data());
    layer.pre.column_stride = 1;
  }

  Outputs outputs(memory);
  Maybe grad_out;
  if (gradients == nullptr) {
    const Argument out = matrix_like("out", args.out, layer.tokens, layer.hidden, x);
    layer.out = matrix_of(out);
    outputs.add(out);
    if (pre) outputs.add(*pre);
  } else {
    RAGGEDMM_REQUIRE(
        weights || gradients->router_weights == nullptr,
        "the router weights' gradient is asked for, expected NULL, as the layer has no such tensor");
    grad_out = read_gradients(*gradients, x, layer, outputs);
  }
  outputs.require_apart_from_each_other();
  for (const Maybe& input : {Maybe(x), Maybe(groups), weights, grad_out, grad_out ? pre : Maybe()}) {
    if (input) outputs.require_apart_from(*input);
  }
  for_each_tensor(layer.experts, [&](const Argument& each) { outputs.require_apart_from(each); });
  return layer;
}

}  // namespace raggedmm
