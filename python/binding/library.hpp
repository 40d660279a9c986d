// Calls into the C library: statuses become exceptions, and PyTorch gives the stream and the workspace.
#pragma once

#include <nanobind/nanobind.h>

#include <stdexcept>

#include "pytorch.hpp"
#include "raggedmm/raggedmm.h"
#include "tensor_view.hpp"

namespace raggedmm::binding {

inline void raise_on_failure(raggedmm_status status) {
  if (status == RAGGEDMM_OK) return;
  if (status == RAGGEDMM_INTERRUPTED) throw nanobind::python_error();
  if (status == RAGGEDMM_INVALID_ARGUMENT || status == RAGGEDMM_UNSUPPORTED_LAYOUT) {
    throw nanobind::value_error(raggedmm_last_error());
  }
  throw std::runtime_error(raggedmm_last_error());
}

// The one thread that Python lets handle signals.
inline unsigned long main_thread = 0;

// Whether a handler raised, as that of Ctrl-C does.
inline int32_t run_signal_handlers() {
  const nanobind::gil_scoped_acquire locked;
  return PyErr_CheckSignals();
}

// Other threads run meanwhile: a launch blocks when the GPU's queue is full.
template <class Function, class... Arguments>
void call_unlocked(Function function, Arguments... arguments) {
  raggedmm_status status = RAGGEDMM_OK;
  const raggedmm_interrupt_check outer = raggedmm_set_interrupt_check(
      PyThread_get_thread_ident() == main_thread ? &run_signal_handlers : nullptr);
  {
    const nanobind::gil_scoped_release unlocked;
    status = function(arguments...);
  }
  raggedmm_set_interrupt_check(outer);
  raise_on_failure(status);
}

// `place` is one of the call's tensors.
template <class Args, class Run>
void run_with_workspace(Args& args, Run run, size_t bytes, const raggedmm_tensor& place) {
  nanobind::object owner;
  if (bytes > 0 && args.workspace == nullptr) {
    raggedmm_tensor workspace = unallocated(place, RAGGEDMM_UINT8, {static_cast<int64_t>(bytes)});
    owner = allocate(workspace);
    args.workspace = workspace.data;
    args.workspace_bytes = bytes;
  }
  args.stream = stream_of(place);
  call_unlocked(run, &args);
}

// Runs a call and returns None, or returns which operands must be copied first: (copy_a, copy_b).
template <class Args, class Plan, class Run>
nanobind::object plan_and_run(Args& args, Plan plan_function, Run run, const raggedmm_tensor& place) {
  raggedmm_plan plan{.struct_size = sizeof plan};
  raise_on_failure(plan_function(&args, &plan));
  if (plan.copy_a != 0 || plan.copy_b != 0) return nanobind::make_tuple(plan.copy_a != 0, plan.copy_b != 0);
  run_with_workspace(args, run, plan.workspace_bytes, place);
  return nanobind::none();
}

}  // namespace raggedmm::binding
