// How an entry point reads its arguments, goes through the executor, and keeps exceptions from leaving it.
#pragma once

#include <cstdio>
#include <exception>

#include "backends/executor.hpp"
#include "core/failure.hpp"
#include "core/tensor_fields.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/sized_structs.hpp"

namespace raggedmm {

inline thread_local Message last_error{};

template <class Body>
raggedmm_status status_of(const Body& body) noexcept {
  try {
    body();
    return RAGGEDMM_OK;
  } catch (const Failure& failure) {
    last_error = failure.message;
    return failure.status;
  } catch (const std::exception& error) {
    std::snprintf(last_error.data(), last_error.size(), "%s", error.what());
    return RAGGEDMM_RUNTIME_ERROR;
  }
}

// NOLINTBEGIN(misc-const-correctness): it does not see what a template's callback changes
// In these, describe(arguments, executor) checks a call and adds its steps. A plan and a run share it.
template <class Args, class Describe>
raggedmm_status plan_call(const Args* args, raggedmm_plan* plan, const Describe& describe) noexcept {
  return status_of([&] {
    const Planning planning;
    Executor executor;
    describe(read_struct("args", args), executor);
    write_struct("plan", plan, executor.plan());
  });
}

template <class Args, class Describe>
raggedmm_status run_call(const Args* args, const Describe& describe) noexcept {
  return status_of([&] {
    const Args whole = read_struct("args", args);
    Workspace workspace;
    if constexpr (requires { whole.workspace; }) workspace = {whole.workspace, whole.workspace_bytes};
    Executor executor(workspace);
    describe(whole, executor);
    executor.run();
  });
}

// For a call that has no struct of arguments.
template <class Describe>
raggedmm_status run_call(const Describe& describe) noexcept {
  return status_of([&] {
    Executor executor;
    describe(executor);
    executor.run();
  });
}
// NOLINTEND(misc-const-correctness)

}  // namespace raggedmm
