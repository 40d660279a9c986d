#include "validate/layer.hpp"

#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "core/failure.hpp"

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

void require_formats(const LayerRequest& layer) {
  for (const Projection* each : layer.experts.all()) {
    if (!each->weights) continue;
    const char* name = each->weights->name();
    require_multipliable("x", Format::kNone, layer.dtype(), name, each->scales.format());
    require_multipliable("activation_format", layer.activation_format, layer.dtype(), name,
                         each->scales.format());
  }
}

void read_experts(const raggedmm_layer_args& args, const Argument& x, LayerRequest& layer) {
  layer.experts = experts_of(args.experts, ExpertsRole::kParameters);
  const auto& [gate_up, up, down] = layer.experts;
  RAGGEDMM_REQUIRE(gate_up.weights.has_value(), "gate_up is NULL, expected a tensor");
  if (!down.weights) fail(RAGGEDMM_INVALID_ARGUMENT, "down is NULL, expected a tensor");
  RAGGEDMM_REQUIRE(!up.weights || layer.activation.is_gated(),
                   "up is given, expected none for an activation that has no gate");
  RAGGEDMM_REQUIRE(!up.bias || up.weights, "up_bias is given without up, expected it in gate_up_bias");
  RAGGEDMM_REQUIRE(!up.adapter.a || up.weights, "up_lora is given without up, expected it in gate_up_lora");
  RAGGEDMM_REQUIRE(layer.order == RAGGEDMM_GATE_FIRST || (layer.activation.is_gated() && !up.weights),
                   "gate_up_order is not the default, expected that unless gate_up holds both halves");
  require_group_count(down.weights->groups(), "experts");
  require_formats(layer);
  layer.features = static_cast<int32_t>(down.scales.elements_in(down.weights->first().extent(-1)));
  layer.products.problem.shape.groups = down.weights->groups();
  require_fitting(layer.experts, ExpertsRole::kParameters, layer.experts, x, layer.holds_both_halves());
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

// Adds them to `outputs`.
Experts read_outputs(const raggedmm_experts* given, ExpertsRole role, const Argument& x,
                     const LayerRequest& layer, Outputs& outputs) {
  const Experts experts = experts_of(given, role);
  require_owners(experts, role, layer.experts);
  require_fitting(experts, role, layer.experts, x, layer.holds_both_halves());
  experts.for_each_tensor([&](const Argument& each) { outputs.add(each); });
  return experts;
}

// A row for each pair, which `is_multiplied` in place or not.
Matrix dense_rows_of(const Argument& tensor, bool is_multiplied) {
  Matrix rows = matrix_of(tensor);
  const bool is_empty = tensor.extent(0) == 0 || tensor.extent(1) == 0;
  RAGGEDMM_REQUIRE(is_empty || tensor.extent(1) == 1 || rows.column_stride == 1,
                   "%s has strides %s, expected dense rows", tensor.name().data(),
                   tensor.strides_text().data());
  rows.column_stride = 1;
  if (tensor.extent(0) == 1 && is_multiplied) rows.row_stride = round_up(tensor.extent(1), kAlignedColumns);
  RAGGEDMM_REQUIRE(is_empty || !is_multiplied || rows.has_aligned_rows(tensor.dtype()),
                   "%s has address %p and strides %s, expected rows that are aligned to 16 bytes",
                   tensor.name().data(), tensor->data, tensor.strides_text().data());
  return rows;
}

Argument read_preactivations(const raggedmm_tensor* given, const Argument& x, LayerRequest& layer) {
  const bool has_adapters = layer.experts.has_adapters();
  const int64_t width = has_adapters ? std::max<int64_t>(layer.kept_column(nullptr),
                                                         Argument("preactivations", given, 2, 2).extent(1))
                                     : layer.pre_width();
  const Argument pre = matrix_like("preactivations", given, layer.pairs(), width, x);
  layer.pre = dense_rows_of(pre, has_adapters);
  return pre;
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
  if (given.experts != nullptr)
    gradients.experts = read_outputs(given.experts, ExpertsRole::kGradients, x, layer, outputs);
  for (size_t i = 0; i < layer.buffers.all().size(); ++i) {
    const auto& own = gradients.experts.all()[i]->weights;
    RAGGEDMM_REQUIRE(!own || !layer.buffers.all()[i]->weights,
                     "%s is asked for, expected NULL, as it is added to a buffer", own->name());
  }
  const auto delayed = [&](const char* name, const raggedmm_tensor* tensor, int64_t columns) {
    if (tensor == nullptr) return Matrix{};
    const Argument rows = matrix_like(name, tensor, layer.pairs(), columns, x);
    outputs.add(rows);
    return dense_rows_of(rows, true);
  };
  gradients.pre = delayed("the preactivations' gradient", given.preactivations, layer.aligned_pre_width());
  gradients.activations = delayed("activations", given.activations, layer.features);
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
  read_experts(args, x, layer);
  const Argument groups = read_groups(args, x, layer);
  const Maybe weights =
      router_weights_of(layer.is_sorted ? "row_weights" : "topk_weights", args.router_weights, layer, x);
  if (weights) layer.router_weights = pair_values_of(*weights);
  Maybe pre;
  if (args.preactivations != nullptr || gradients != nullptr)
    pre = read_preactivations(args.preactivations, x, layer);

  Outputs outputs(memory);
  if (args.grad_buffers != nullptr)
    layer.buffers = read_outputs(args.grad_buffers, ExpertsRole::kBuffers, x, layer, outputs);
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
  layer.experts.for_each_tensor([&](const Argument& each) { outputs.require_apart_from(each); });
  return layer;
}

}  // namespace raggedmm
