#include "validate/layer.hpp"

#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "core/failure.hpp"
#include "validate/layer_training.hpp"
#include "validate/sized_structs.hpp"

namespace raggedmm {
namespace {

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

// A shared expert that is not quantized takes plain rows.
void require_formats(const LayerRequest& layer, const Experts& experts, Format rows) {
  for (const Projection* each : experts.all()) {
    if (!each->weights) continue;
    const char* name = each->weights->name();
    require_multipliable("x", Format::kNone, layer.dtype(), name, each->scales.format());
    require_multipliable(layer.x_scales.format != Format::kNone ? "x" : "activation_format", rows,
                         layer.dtype(), name, each->scales.format());
  }
}

// Returns down.
const Stack& require_whole(const LayerRequest& layer, const Experts& experts, ExpertsRole role,
                           const Argument& x) {
  const auto& [gate_up, up, down] = experts;
  const bool is_shared = role == ExpertsRole::kShared;
  const char* whose = is_shared ? "shared " : "";
  RAGGEDMM_REQUIRE(gate_up.weights.has_value(), "%sgate_up is NULL, expected a tensor", whose);
  if (!down.weights) fail(RAGGEDMM_INVALID_ARGUMENT, "%sdown is NULL, expected a tensor", whose);
  RAGGEDMM_REQUIRE(!up.weights || layer.activation.is_gated(),
                   "%sup is given, expected none for an activation that has no gate", whose);
  RAGGEDMM_REQUIRE(!up.bias || up.weights, "up_bias is given without up, expected it in gate_up_bias");
  RAGGEDMM_REQUIRE(!up.adapter.a || up.weights, "up_lora is given without up, expected it in gate_up_lora");
  RAGGEDMM_REQUIRE(
      is_shared || layer.order == RAGGEDMM_GATE_FIRST || (layer.activation.is_gated() && !up.weights),
      "gate_up_order is not the default, expected that unless gate_up holds both halves");
  require_group_count(down.weights->groups(), "experts");
  require_formats(layer, experts,
                  is_shared && !down.is_quantized() ? Format::kNone : layer.activation_format);
  require_fitting(experts, role, experts, x, layer.activation.is_gated() && !up.weights);
  if (gate_up.bias && up.bias) up.bias->require_dtype({gate_up.bias->dtype()});
  return *down.weights;
}

void read_experts(const raggedmm_layer_args& args, const Argument& x, bool is_backward, LayerRequest& layer) {
  layer.experts = experts_of(args.experts, ExpertsRole::kParameters, is_backward && layer.recipe.is_mx());
  layer.products.problem.shape.groups =
      require_whole(layer, layer.experts, ExpertsRole::kParameters, x).groups();
  layer.routing.experts = layer.expert_count();
  layer.features = layer.experts.features();
}

Argument read_slabs(const raggedmm_layer_args& args, const Argument& x, LayerRequest& layer) {
  RAGGEDMM_REQUIRE(args.counts != nullptr && args.offs == nullptr && args.topk_ids == nullptr,
                   "x comes in slabs, expected counts to say how many rows each has");
  const int32_t slab_rows = layer.routing.slab_tokens = checked_count("slab_rows", args.slab_rows);
  RAGGEDMM_REQUIRE(int64_t{slab_rows} * layer.expert_count() == x.extent(0),
                   "x has %d rows in slabs of %d, expected a slab for each of %d experts", x.extent(0),
                   slab_rows, layer.expert_count());
  Shape& shape = layer.products.problem.shape;
  shape.split = Split::kSlabs;
  shape.rows = slab_rows;
  const Argument counts = read_sizes(nullptr, args.counts, x, layer.products);
  shape.split = Split::kRows;
  layer.routing.ids = pair_values_of(counts);
  return counts;
}

// Returns topk_ids, offs or counts; or nothing, for the whole block.
Maybe read_groups(const raggedmm_layer_args& args, const Argument& x, LayerRequest& layer) {
  layer.top_k = 1;
  if (args.route != nullptr) {
    RAGGEDMM_REQUIRE(args.topk_ids == nullptr && args.offs == nullptr && args.counts == nullptr &&
                         args.router_weights == nullptr && args.slab_rows == 0,
                     "route is given with ids, sizes or router weights, expected none of those");
    return std::nullopt;
  }
  if (args.slab_rows != 0) return read_slabs(args, x, layer);
  layer.is_sorted = args.topk_ids == nullptr;
  if (layer.is_sorted) {
    RAGGEDMM_REQUIRE(layer.capacity == 0, "capacity is %d, expected none for rows that are sorted",
                     layer.capacity);
    layer.products.problem.shape.rows = x.extent(0);
    return read_sizes(args.offs, args.counts, x, layer.products);
  }
  RAGGEDMM_REQUIRE(args.offs == nullptr && args.counts == nullptr,
                   "topk_ids is given with offs or counts, expected one of them");
  const Argument ids("topk_ids", args.topk_ids, 2, 2);
  require_ids(ids, x);
  layer.routing.ids = pair_values_of(ids);
  layer.top_k = ids.extent(1);
  return ids;
}

void read_block(const raggedmm_layer_args& args, const Argument& x, LayerRequest& layer, Accesses& accesses) {
  RAGGEDMM_REQUIRE(args.shared != nullptr || args.shared_gate == nullptr,
                   "shared_gate is given without shared, expected both");
  RAGGEDMM_REQUIRE(args.shared == nullptr || args.route != nullptr,
                   "shared is given without route, expected both");
  if (args.route == nullptr) return;
  RAGGEDMM_REQUIRE(layer.x_scales.format == Format::kNone,
                   "x is quantized, expected plain values for the router");
  RAGGEDMM_REQUIRE(args.shared == nullptr || args.shared_output == nullptr,
                   "shared and shared_output are both given, expected one of them");
  RouteRequest& route = layer.route.emplace(block_route(read_struct("route", args.route), x, accesses));
  const int32_t experts = route.step.rule.experts;
  if (layer.routing.expert_map != nullptr) {
    RAGGEDMM_REQUIRE(layer.routing.mapped_ids == experts,
                     "expert_map has %d entries, expected %d, one for each row of router",
                     layer.routing.mapped_ids, experts);
  } else {
    RAGGEDMM_REQUIRE(layer.expert_count() == experts,
                     "router has %d rows, expected %d, one for each expert, or an expert_map", experts,
                     layer.expert_count());
  }
  layer.top_k = route.step.rule.top_k;
  if (args.shared == nullptr) return;
  layer.shared = experts_of(args.shared, ExpertsRole::kShared);
  const int32_t count = require_whole(layer, layer.shared, ExpertsRole::kShared, x).groups();
  RAGGEDMM_REQUIRE(count == 1, "shared has %d experts, expected one", count);
  if (args.shared_gate != nullptr)
    route.gate = matrix_of(accesses.read(matrix_like("shared_gate", args.shared_gate, 1, layer.hidden, x)));
}

// Returns the addend.
Maybe read_addends(const raggedmm_layer_args& args, const Argument& x, LayerRequest& layer,
                   Accesses& accesses) {
  const auto like_x = [&](const char* name, const raggedmm_tensor* tensor) {
    return matrix_like(name, tensor, layer.tokens, layer.hidden, x);
  };
  if (args.shared_output != nullptr)
    layer.shared_output.values = matrix_of(accesses.read(like_x("shared_output", args.shared_output)));
  if (const Maybe weights = maybe("shared_weights", args.shared_weights, 1)) {
    RAGGEDMM_REQUIRE(args.shared_output != nullptr,
                     "shared_weights is given without shared_output, expected both");
    weights->require_shape({layer.tokens});
    weights->require_dtype({DType::kFloat32});
    weights->require_device_of(x);
    layer.shared_output.scale = pair_values_of(accesses.read(*weights));
  }
  if (args.addend == nullptr) return std::nullopt;
  const Argument addend = like_x("addend", args.addend);
  layer.addend.values = matrix_of(addend);
  return addend;
}

// Returns a stand-in for the values, which has their dtype, shape and device.
Argument read_codes(const raggedmm_layer_args& args, const Argument& codes, LayerRequest& layer,
                    Accesses& accesses, Arena& arena) {
  require_on_a_device(codes);
  const StackScales scales({"x_scales", "x's scale", "x's global_scale", "x's zero_point"}, args.x_scales,
                           {"x", args.x, 0}, false);
  scales.require_global_scale_for(1);
  scales.for_each([&](const Argument& each) { accesses.read(each); });
  accesses.read(codes);
  layer.x_scales = scales.scales(arena);
  RAGGEDMM_REQUIRE(!layer.x_scales.is_prepared, "x is prepared, expected that only of weights");
  RAGGEDMM_REQUIRE(layer.activation_format == Format::kNone || layer.activation_format == scales.format(),
                   "activation_format is %s, expected none or that of x, %s",
                   name_of(layer.activation_format), name_of(scales.format()));
  layer.activation_format = scales.format();
  alignas(16) static constexpr std::array<char, 16> kNowhere{};
  raggedmm_tensor& values = arena.new_array<raggedmm_tensor>(1).front();
  values = {const_cast<char*>(kNowhere.data()),
            RAGGEDMM_BFLOAT16,
            codes->memory,
            codes->device,
            2,
            {codes.extent(0), scales.elements_in(codes.extent(1))},
            {RAGGEDMM_BROADCAST, RAGGEDMM_BROADCAST}};
  return {"x", &values, 2, 2};
}

// A GPU's kernels report a bad value themselves.
void read_activation_scales(const Argument& scales, const Argument& x, LayerRequest& layer) {
  RAGGEDMM_REQUIRE(has_global_scale(layer.activation_format),
                   "activation_scales is given and activation_format is %s, expected nvfp4",
                   name_of(layer.activation_format));
  scales.require_shape({2});
  scales.require_dtype({DType::kFloat32});
  scales.require_device_of(x);
  auto* first = static_cast<float*>(scales.data());
  for (int i = 0; i < 2 && !scales.is_on_gpu() && scales.has_memory(); ++i) {
    const float value = first[i * scales.stride(0)];
    RAGGEDMM_REQUIRE(!is_bad_global_scale(value),
                     "activation_scales[%d] is %g, expected a positive number that is finite", i, value);
  }
  layer.x_global_scale = {first};
  layer.activations_global_scale = {first + scales.stride(0)};
}

void require_plain_rows(const raggedmm_layer_args& args, const LayerRequest& layer) {
  const Experts& experts = layer.experts;
  const char* user = experts.gate_up.adapter.a || experts.up.adapter.a ? "an adapter on gate_up" : nullptr;
  if (layer.input_scale().data != nullptr) user = "weight_on_input";
  if (args.preactivations != nullptr) user = "a backward pass";
  RAGGEDMM_REQUIRE(user == nullptr, "x is quantized, expected plain values for %s", user);
}

bool is_same_view(const Argument& one, const Argument& other) {
  return one.begin() == other.begin() && one.dtype() == other.dtype() &&
         (one.extent(0) == 1 || one.stride(0) == other.stride(0)) && one.stride(1) == other.stride(1);
}

}  // namespace

void LayerRequest::set_tokens(int32_t count) {
  Shape& shape = products.problem.shape;
  routing.tokens = tokens = count;
  routing.top_k = top_k;
  routing.rows = shape.rows = capacity > 0 ? std::min(capacity, pairs()) : pairs();
  if (routing.expert_map != nullptr) {
    const auto share = ceil_div<int64_t>(int64_t{pairs()} * expert_count(), routing.mapped_ids);
    shape.likely_rows = static_cast<int32_t>(std::min<int64_t>(share, shape.rows));
  }
  if (route) route->step.tokens = count;
}

LayerRequest validate(const raggedmm_layer_args& args, const raggedmm_layer_gradients* gradients,
                      CallMemory& memory) {
  const Argument given_x("x", args.x, 2, 2);
  LayerRequest layer{
      .products = {.tuning = checked_tuning(args.tuning),
                   .on_gpu = given_x.is_on_gpu(),
                   .device = given_x->device,
                   .may_skip_variant = true},
      .capacity = checked_count("capacity", args.capacity),
      .x = matrix_of(given_x),
      .activation = activation_of(args),
      .order = checked_enum("gate_up_order", args.gate_up_order, RAGGEDMM_INTERLEAVED),
      .weight_on_input = args.weight_on_input != 0,
      .activation_format = args.activation_format == 0 || gradients != nullptr
                               ? Format::kNone
                               : checked_format("activation_format", args.activation_format),
      .fuse_gather = checked_enum("fuse_gather", args.fuse_gather, RAGGEDMM_DO_NOT_FUSE),
      .fuse_activation = checked_enum("fuse_activation", args.fuse_activation, RAGGEDMM_DO_NOT_FUSE)};
  read_recipe(args, layer);
  Accesses accesses(memory);
  const Argument x =
      args.x_scales != nullptr ? read_codes(args, given_x, layer, accesses, memory.arena) : given_x;
  require_operand(x);
  layer.products.problem.input_dtype = layer.products.problem.out_dtype = x.dtype();
  layer.hidden = x.extent(1);
  read_experts(args, x, gradients != nullptr, layer);
  require_casts(layer);
  accesses.read(read_groups(args, x, layer));
  RAGGEDMM_REQUIRE(args.expert_map == nullptr || layer.has_ids(),
                   "expert_map is given, expected none without topk_ids");
  accesses.read(read_expert_map(args.expert_map, x, layer.routing));
  read_block(args, x, layer, accesses);
  layer.set_tokens(x.extent(0));
  const Maybe weights = accesses.read(
      router_weights_of(layer.has_ids() ? "topk_weights" : "row_weights", args.router_weights, layer, x));
  if (weights) layer.router_weights = pair_values_of(*weights);
  if (args.x_scales != nullptr) require_plain_rows(args, layer);
  Maybe pre;
  if (args.preactivations != nullptr || gradients != nullptr)
    pre = read_preactivations(args.preactivations, x, layer);

  Outputs& outputs = accesses.outputs();
  if (args.grad_buffers != nullptr)
    layer.buffers = read_outputs(args.grad_buffers, ExpertsRole::kBuffers, x, layer, outputs);
  if (gradients == nullptr) {
    const Argument out = matrix_like("out", args.out, layer.tokens, layer.hidden, x);
    layer.out = matrix_of(out);
    outputs.add(out);
    if (pre) outputs.add(*pre);
    if (const Maybe scales = accesses.read(maybe("activation_scales", args.activation_scales, 1)))
      read_activation_scales(*scales, x, layer);
    // Each element of these is last read before that of `out` is written.
    for (const Maybe& input : {Maybe(x), read_addends(args, x, layer, accesses)}) {
      if (input && !is_same_view(out, *input)) accesses.read(*input);
    }
  } else {
    RAGGEDMM_REQUIRE(!layer.route, "route is given, expected the topk_ids and router_weights that it wrote");
    RAGGEDMM_REQUIRE(
        weights || gradients->router_weights == nullptr,
        "the router weights' gradient is asked for, expected NULL, as the layer has no such tensor");
    for (const Maybe& input : {Maybe(x), Maybe(read_gradients(*gradients, x, layer, outputs)), pre})
      accesses.read(input);
  }
  accesses.require_apart();
  for (const Experts* experts : {&layer.experts, &layer.shared})
    experts->for_each_tensor([&](const Argument& each) { outputs.require_apart_from(each); });
  return layer;
}

}  // namespace raggedmm
