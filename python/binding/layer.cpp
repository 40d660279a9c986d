// The experts layer, and its first and last steps. _moe/passes.py has the table of its slots.
#include <array>
#include <functional>
#include <string>

#include "call.hpp"
#include "core/activation.hpp"
#include "core/dtype.hpp"
#include "library.hpp"
#include "module.hpp"
#include "route.hpp"
#include "unchecked.hpp"

namespace nb = nanobind;

namespace raggedmm::binding {
namespace {

constexpr auto kActivationNames = [] {
  std::array<const char*, kActivationCount> names{};
  std::ranges::transform(kActivations, names.begin(), &ActivationRow::name);
  return names;
}();
constexpr std::array kOrderNames = {"gate_first", "up_first", "interleaved"};

const raggedmm_lora* adapter_of(Call& call, Slot a, Slot b, Slot scale) {
  if (call[a].is_none() && call[b].is_none()) return nullptr;
  return call.keep(raggedmm_lora{sizeof(raggedmm_lora), call.tensor(a), call.tensor(b),
                                 call[scale].is_none() ? 1 : nb::cast<double>(call[scale])});
}

raggedmm_experts with_weights(const Operand& gate_up, const Operand& up, const Operand& down) {
  return {.struct_size = sizeof(raggedmm_experts),
          .gate_up = gate_up.tensors,
          .up = up.tensors,
          .down = down.tensors,
          .gate_up_count = gate_up.count,
          .up_count = up.count,
          .down_count = down.count,
          .gate_up_scales = gate_up.scales,
          .up_scales = up.scales,
          .down_scales = down.scales};
}

const raggedmm_experts* buffers_of(Call& call) {
  const Operand gate_up = call.operand("gate_up_buffer"_slot);
  const Operand up = call.operand("up_buffer"_slot);
  const Operand down = call.operand("down_buffer"_slot);
  if (gate_up.tensors == nullptr && up.tensors == nullptr && down.tensors == nullptr) return nullptr;
  return call.keep(with_weights(gate_up, up, down));
}

// These two read a call's tensors, or their gradients, which have the same slots.
raggedmm_experts experts_of(Call& call, bool are_transposed = false) {
  const Operand gate_up = call.operand("gate_up"_slot, are_transposed);
  const Operand up = call.operand("up"_slot, are_transposed);
  const Operand down = call.operand("down"_slot, are_transposed);
  raggedmm_experts experts = with_weights(gate_up, up, down);
  experts.gate_up_bias = call.tensor("gate_up_bias"_slot);
  experts.up_bias = call.tensor("up_bias"_slot);
  experts.down_bias = call.tensor("down_bias"_slot);
  experts.gate_up_lora = adapter_of(call, "gate_up_a"_slot, "gate_up_b"_slot, "gate_up_scale"_slot);
  experts.up_lora = adapter_of(call, "up_a"_slot, "up_b"_slot, "up_scale"_slot);
  experts.down_lora = adapter_of(call, "down_a"_slot, "down_b"_slot, "down_scale"_slot);
  return experts;
}

const raggedmm_tensor* router_weights_of(Call& call) {
  const raggedmm_tensor* by_slot = call.tensor("topk_weights"_slot);
  return by_slot != nullptr ? by_slot : call.tensor("row_weights"_slot);
}

raggedmm_layer_args args_of(Call& call, const raggedmm_experts& experts) {
  const Operand given = call.operand("x"_slot);
  if (given.tensors == nullptr || given.count > 0) throw nb::type_error("x is no tensor, expected one");
  const raggedmm_tensor& x = *given.tensors;
  std::array<int32_t, 2> fusions{};
  const raggedmm_tuning* tuning = call.tuning("tuning"_slot, &fusions);
  return {.struct_size = sizeof(raggedmm_layer_args),
          .x = &x,
          .out = call.tensor("out"_slot),
          .topk_ids = call.tensor("topk_ids"_slot),
          .offs = call.sizes("offs"_slot, x),
          .counts = call.sizes("counts"_slot, x),
          .router_weights = router_weights_of(call),
          .experts = &experts,
          .preactivations = call.tensor("preactivations"_slot),
          .tuning = tuning,
          .activation = call.choice("activation"_slot, kActivationNames, "a callable or "),
          .gate_up_order = call.choice("gate_up_order"_slot, kOrderNames),
          .alpha = call.positive("alpha"_slot),
          .limit = call.positive("limit"_slot),
          .weight_on_input = call.flag("weight_on_input"_slot),
          .fuse_gather = fusions[0],
          .fuse_activation = fusions[1],
          .activation_format = call.format("activation_format"_slot),
          .grad_buffers = buffers_of(call),
          .shared_output = call.tensor("shared_output"_slot),
          .shared_weights = call.tensor("shared_weights"_slot),
          .addend = call.tensor("addend"_slot),
          .expert_map = call.tensor("expert_map"_slot),
          .capacity = call.count("capacity"_slot),
          .slab_rows = call.count("slab_rows"_slot),
          .x_scales = given.scales,
          .recipe = call.count("recipe"_slot),
          .activation_scales = call.tensor("activation_scales"_slot)};
}

const raggedmm_experts* shared_of(Call& call) {
  const Operand gate_up = call.stack("shared_gate_up"_slot);
  const Operand up = call.stack("shared_up"_slot);
  const Operand down = call.stack("shared_down"_slot);
  if (gate_up.tensors == nullptr && down.tensors == nullptr) return nullptr;
  return call.keep(with_weights(gate_up, up, down));
}

// With the slots of the whole block, if it has a router.
raggedmm_layer_args forward_args_of(Call& call, const raggedmm_experts& experts) {
  raggedmm_layer_args args = args_of(call, experts);
  if (call["router"_slot].is_none()) return args;
  args.route = call.keep(route_args_of(call));
  args.shared = shared_of(call);
  args.shared_gate = call.tensor("shared_gate"_slot);
  return args;
}

// Gives the call the caller's own, if there is one.
void read_workspace(const Call& call, raggedmm_layer_args& args, size_t needed) {
  if (call["workspace"_slot].is_none()) return;
  const raggedmm_tensor workspace = call.scratch("workspace"_slot);
  int64_t elements = 1;
  for (int32_t i = workspace.rank - 1; i >= 0; elements *= workspace.shape[i--]) {
    if (workspace.shape[i] > 1 && workspace.strides[i] != elements)
      throw nb::value_error("workspace is not contiguous, expected one run of memory");
  }
  args.workspace = workspace.data;
  args.workspace_bytes = elements * size_of(static_cast<DType>(workspace.dtype));
  std::string fault;
  if (args.workspace_bytes < needed)
    fault =
        "has " + std::to_string(args.workspace_bytes) + " bytes, expected at least " + std::to_string(needed);
  if (workspace.memory != args.x->memory || workspace.device != args.x->device)
    fault = "is on " + device_text(workspace) + ", expected " + device_text(*args.x) + ", where x is";
  if (!fault.empty()) throw nb::value_error(("workspace " + fault).c_str());
}

raggedmm_status plan_forward(const raggedmm_layer_args* args, raggedmm_plan* plan) {
  return raggedmm_layer_plan(args, nullptr, plan);
}

raggedmm_status run_forward(const raggedmm_layer_args* args) {
  if (args->route != nullptr) return raggedmm_moe_block(args);
  return args->topk_ids != nullptr ? raggedmm_moe_experts(args) : raggedmm_grouped_mlp(args);
}

nb::object layer(const nb::dict& slots) {
  Call call(slots);
  const raggedmm_experts experts = experts_of(call);
  raggedmm_layer_args args = forward_args_of(call, experts);
  const auto plan_with_workspace = [&](const raggedmm_layer_args* own, raggedmm_plan* plan) {
    const raggedmm_status status = plan_forward(own, plan);
    if (status == RAGGEDMM_OK) read_workspace(call, args, plan->workspace_bytes);
    return status;
  };
  return plan_and_run(args, plan_with_workspace, run_forward, *args.x);
}

raggedmm_tensor unallocated_out(const raggedmm_layer_args& args) {
  const raggedmm_tensor& x = *args.x;
  if (args.x_scales == nullptr) return unallocated(x, x.dtype, {x.shape[0], x.shape[1]});
  return unallocated(x, RAGGEDMM_BFLOAT16, {x.shape[0], Operand{args.experts->down}.extent(2)});
}

size_t workspace_bytes(const nb::dict& slots) {
  Call call(slots);
  const raggedmm_experts experts = experts_of(call);
  raggedmm_layer_args args = forward_args_of(call, experts);
  const raggedmm_tensor out = unallocated_out(args);
  if (args.out == nullptr) args.out = &out;
  size_t bytes = 0;
  call_unlocked(raggedmm_layer_workspace_bytes, &args, &bytes);
  return bytes;
}

// That of the pre-activations and any adapters' narrow rows, as in _moe/passes.py.
int64_t kept_width(const raggedmm_experts& experts) {
  const int64_t width = Operand{experts.gate_up}.extent(2) + Operand{experts.up}.extent(2);
  int64_t ranks = 0;
  for (const raggedmm_lora* lora : {experts.gate_up_lora, experts.up_lora, experts.down_lora})
    ranks += lora == nullptr ? 0 : round_up<int64_t>(Operand{lora->a}.extent(2), 8);
  return ranks == 0 ? width : round_up<int64_t>(round_up<int64_t>(width, 8) + ranks, 64);
}

// Returns the result, and the pre-activations if autograd must record it; or None.
nb::object try_layer(const nb::dict& slots) {
  return try_unchecked(slots, [](Call& call) -> nb::object {
    const raggedmm_experts experts = experts_of(call);
    raggedmm_layer_args args = forward_args_of(call, experts);
    const raggedmm_tensor& x = *args.x;
    const int64_t top_k = args.topk_ids != nullptr ? args.topk_ids->shape[1] : 1;
    const bool is_recorded = call.needs_gradient();
    const bool has_out = args.out != nullptr;
    if (std::max(x.shape[0], top_k) > RAGGEDMM_MAX_EXTENT ||
        (is_recorded && (has_out || args.route != nullptr)))
      return nb::none();
    const int64_t rows = std::min(x.shape[0] * top_k, args.capacity > 0 ? args.capacity : INT64_MAX);
    raggedmm_tensor out = unallocated_out(args);
    raggedmm_tensor pre = unallocated(x, x.dtype, {rows, kept_width(experts)});
    if (!has_out) args.out = &out;
    if (is_recorded) args.preactivations = &pre;
    const size_t bytes = workspace_bytes_of(call, args, plan_forward);
    if (!is_recorded) read_workspace(call, args, bytes);
    const nb::object results = nb::make_tuple(has_out ? nb::borrow(call["out"_slot]) : allocate(out),
                                              is_recorded ? allocate(pre) : nb::none());
    run_with_workspace(args, run_forward, bytes, x);
    return results;
  });
}

// Both functions of a backward pass, for the gradients that a call's slots ask for.
class Backward {
 public:
  explicit Backward(Call& gradients)
      : experts_(experts_of(gradients)),
        wanted_{.struct_size = sizeof wanted_,
                .out = gradients.tensor("out"_slot),
                .x = gradients.tensor("x"_slot),
                .router_weights = router_weights_of(gradients),
                .experts = &experts_,
                .preactivations = gradients.tensor("preactivations"_slot),
                .activations = gradients.tensor("activations"_slot)} {}
  Backward(const Backward&) = delete;
  Backward& operator=(const Backward&) = delete;

  raggedmm_status operator()(const raggedmm_layer_args* args, raggedmm_plan* plan) const {
    return raggedmm_layer_plan(args, &wanted_, plan);
  }
  raggedmm_status operator()(const raggedmm_layer_args* args) const {
    return raggedmm_layer_backward(args, &wanted_);
  }

 private:
  raggedmm_experts experts_;
  raggedmm_layer_gradients wanted_;
};

nb::object layer_backward(const nb::dict& slots, const nb::dict& gradient_slots) {
  Call call(slots);
  const raggedmm_experts experts = experts_of(call, (call.count("recipe"_slot) & RAGGEDMM_MXFP8_RECIPE) != 0);
  raggedmm_layer_args args = args_of(call, experts);
  Call gradients(gradient_slots);
  const Backward backward(gradients);
  return plan_and_run(args, std::cref(backward), std::cref(backward), *args.x);
}

// Weights' gradients get the weights' own layout, which spares autograd a copy. A list's are stacked.
nb::object new_gradient(const Operand& owner) {
  const raggedmm_tensor& first = *owner.tensors;
  const int64_t rows = owner.extent(2);
  const int64_t columns = owner.extent(1);
  raggedmm_tensor gradient = unallocated(first, first.dtype, {columns});
  if (owner.rank() == 2) gradient = unallocated(first, first.dtype, {rows, columns});
  if (owner.rank() == 3) {
    gradient =
        unallocated(first, first.dtype, {owner.count > 0 ? owner.count : first.shape[0], rows, columns});
    const int64_t* strides = first.strides + (owner.count > 0 ? 0 : 1);
    if (strides[0] == 1 && strides[1] != 1) {
      gradient.strides[1] = 1;
      gradient.strides[2] = std::max<int64_t>(rows, 1);
    }
  }
  return allocate(gradient);
}

// For a call whose forward pass has run. Returns the gradients of the slots that are wanted, or None.
nb::object try_layer_backward(const nb::dict& slots, nb::handle grad, const nb::list& wanted) {
  return try_unchecked(slots, [&](Call& call) -> nb::object {
    const raggedmm_experts experts = experts_of(call);
    raggedmm_layer_args args = args_of(call, experts);
    nb::list results;
    const nb::dict gradient_slots;
    gradient_slots["out"] = grad;
    for (const nb::handle name : wanted) {
      const nb::object gradient = new_gradient(call.operand({"a gradient's owner", name}));
      gradient_slots[name] = gradient;
      results.append(gradient);
    }
    Call gradients(gradient_slots, true);
    const Backward backward(gradients);
    call.sign(static_cast<int64_t>(gradients.signature()));
    run_with_workspace(args, std::cref(backward), workspace_bytes_of(call, args, std::cref(backward)),
                       *args.x);
    return results;
  });
}

raggedmm_routing_args routing_args_of(Call& call) {
  const raggedmm_tensor& tokens = call.required_tensor("x"_slot);
  return {.struct_size = sizeof(raggedmm_routing_args),
          .tokens = &tokens,
          .rows = call.tensor("rows"_slot),
          .row_of_pair = call.tensor("row_of_pair"_slot),
          .router_weights = call.tensor("topk_weights"_slot),
          .topk_ids = call.tensor("topk_ids"_slot),
          .offs = call.tensor("offs"_slot),
          .stream = stream_of(tokens),
          .expert_map = call.tensor("expert_map"_slot),
          .slab_rows = call.count("slab_rows"_slot)};
}

void dispatch(const nb::dict& slots) {
  Call call(slots);
  raggedmm_routing_args args = routing_args_of(call);
  plan_and_run(args, raggedmm_dispatch_plan, raggedmm_dispatch, *args.tokens);
}

template <auto kFunction>
void run_routing(const nb::dict& slots) {
  Call call(slots);
  const raggedmm_routing_args args = routing_args_of(call);
  call_unlocked(kFunction, &args);
}

}  // namespace

void define_layer(nb::module_& module) {
  module.def("layer", &layer);
  module.def("try_layer", &try_layer);
  module.def("workspace_bytes", &workspace_bytes);
  module.def("layer_backward", &layer_backward);
  module.def("try_layer_backward", &try_layer_backward);
  module.def("dispatch", &dispatch);
  module.def("combine", &run_routing<raggedmm_combine>);
  module.def("dot_pairs", &run_routing<raggedmm_dot_pairs>);
}

}  // namespace raggedmm::binding
