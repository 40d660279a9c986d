// Calls that come straight from the user. The binding serves those that need nothing of Python, and returns
// None for any other, with nothing written.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "call.hpp"
#include "library.hpp"

namespace raggedmm::binding {

// The workspace that recent calls needed, which spares a plan. An entry is only a guess: the library checks
// every call, and refuses a workspace that is too small. The GIL guards it.
struct KnownPlan {
  uint64_t signature = 0;
  size_t workspace_bytes = 0;
};
inline std::array<KnownPlan, 1024> known_plans;

inline KnownPlan& known_plan_of(const Call& call) {
  return known_plans[call.signature() % known_plans.size()];
}

// Returns attempt(call), or None if it was refused. Python then finds out why, and has the better message.
template <class Attempt>
nanobind::object try_unchecked(const nanobind::dict& slots, const Attempt& attempt) {
  if (!is_eager()) return nanobind::none();
  Call call(slots, true);
  try {
    return attempt(call);
  } catch (const nanobind::builtin_exception&) {
    known_plan_of(call) = {};
    return nanobind::none();
  }
}

// Results are allocated only after this, as a call that is refused may name sizes that no memory holds.
template <class Args, class Plan>
size_t workspace_bytes_of(const Call& call, const Args& args, Plan plan_function) {
  KnownPlan& known = known_plan_of(call);
  if (known.signature != call.signature()) {
    raggedmm_plan plan{.struct_size = sizeof plan};
    raise_on_failure(plan_function(&args, &plan));
    if (plan.copy_a != 0 || plan.copy_b != 0) throw nanobind::value_error("an operand needs a copy");
    known = {call.signature(), plan.workspace_bytes};
  }
  return known.workspace_bytes;
}

}  // namespace raggedmm::binding
