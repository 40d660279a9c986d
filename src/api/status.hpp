// How an entry point reads its arguments, and keeps exceptions from leaving it.
#pragma once

#include <cstdio>
#include <exception>

#include "core/failure.hpp"
#include "core/sized_structs.hpp"
#include "core/tensor_fields.hpp"
#include "raggedmm/raggedmm.h"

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

// `make` takes the caller's arguments, and returns their plan.
template <class Args, class Make>
raggedmm_status status_of_plan(const Args* args, raggedmm_plan* plan, const Make& make) noexcept {
  return status_of([&] {
    const Planning planning;
    write_struct("plan", plan, make(read_struct("args", args)));
  });
}

template <class Args, class Run>
raggedmm_status status_of_call(const Args* args, const Run& run) noexcept {
  return status_of([&] { run(read_struct("args", args)); });
}

}  // namespace raggedmm
