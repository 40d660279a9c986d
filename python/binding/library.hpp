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

// A call and its plan.
template <class Args>
class Planned {
 public:
  template <class Plan>
  Planned(Args& args, Plan plan_function) : args_(args), status_(plan_function(&args, &plan_)) {}

  [[nodiscard]] bool can_run() const {
    return status_ == RAGGEDMM_OK && plan_.copy_a == 0 && plan_.copy_b == 0;
  }

  // Runs it and returns None, or returns which operands must be copied first: (copy_a, copy_b). `place` is
  // one of its tensors.
  template <class Run>
  nanobind::object run(Run run_function, const raggedmm_tensor& place) const {
    raise_on_failure(status_);
    if (!can_run()) return nanobind::make_tuple(plan_.copy_a != 0, plan_.copy_b != 0);
    nanobind::object owner;
    if (plan_.workspace_bytes > 0 && args_.workspace == nullptr) {
      raggedmm_tensor bytes =
          unallocated(place, RAGGEDMM_UINT8, {static_cast<int64_t>(plan_.workspace_bytes)});
      owner = allocate(bytes);
      args_.workspace = bytes.data;
      args_.workspace_bytes = plan_.workspace_bytes;
    }
    args_.stream = stream_of(place);
    call_unlocked(run_function, &args_);
    return nanobind::none();
  }

 private:
  Args& args_;
  raggedmm_plan plan_{.struct_size = sizeof plan_};
  raggedmm_status status_;
};

}  // namespace raggedmm::binding
