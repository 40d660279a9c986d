// The router. _moe/route.py has the table of its slots.
#include "route.hpp"

#include "core/route.hpp"
#include "library.hpp"
#include "module.hpp"

namespace nb = nanobind;

namespace raggedmm::binding {
namespace {

int32_t logits_dtype_of(const Call& call) {
  const nb::handle dtype = call["logits_dtype"_slot];
  if (dtype.is_none()) return 0;
  if (code_of(dtype) == 0) throw nb::value_error("logits_dtype is unknown, expected a floating-point dtype");
  return code_of(dtype);
}

int32_t required_count(Call& call, Slot slot) {
  if (call[slot].is_none()) throw nb::type_error("a count of the router's is None, expected an int");
  return call.count(slot);
}

double scale_of(const Call& call) {
  const nb::handle scale = call["scale"_slot];
  if (!nb::isinstance<nb::float_>(scale) && !nb::isinstance<nb::int_>(scale))
    throw nb::type_error("scale is no number, expected a float");
  return nb::cast<double>(scale);
}

void route(const nb::dict& slots) {
  Call call(slots);
  raggedmm_route_args args = route_args_of(call);
  args.x = call.tensor("x"_slot);
  plan_and_run(args, raggedmm_route_plan, raggedmm_route,
               args.x != nullptr ? *args.x : call.required_tensor("logits"_slot));
}

void route_backward(const nb::dict& slots) {
  Call call(slots);
  raggedmm_route_args args = route_args_of(call);
  args.stream = stream_of(call.required_tensor("logits"_slot));
  call_unlocked(raggedmm_route_backward, &args, call.tensor("grad_weights"_slot),
                call.tensor("grad_logits"_slot));
}

}  // namespace

raggedmm_route_args route_args_of(Call& call) {
  return {.struct_size = sizeof(raggedmm_route_args),
          .logits = call.tensor("logits"_slot),
          .router = call.tensor("router"_slot),
          .router_bias = call.tensor("router_bias"_slot),
          .choice_bias = call.tensor("choice_bias"_slot),
          .ids = call.tensor("ids"_slot),
          .weights = call.tensor("weights"_slot),
          .counts = call.tensor("expert_counts"_slot),
          .top_k = required_count(call, "top_k"_slot),
          .score = call.choice("score"_slot, kScoreNames),
          .groups = required_count(call, "groups"_slot),
          .top_groups = required_count(call, "top_groups"_slot),
          .group_rank = required_count(call, "group_rank"_slot),
          .normalizes = call.flag("normalize"_slot),
          .scale = scale_of(call),
          .logits_dtype = logits_dtype_of(call)};
}

void define_route(nb::module_& module) {
  module.attr("MAX_ROUTED_EXPERTS") = RAGGEDMM_MAX_ROUTED_EXPERTS;
  module.def("route", &route);
  module.def("route_backward", &route_backward);
}

}  // namespace raggedmm::binding
