// How an entry point keeps exceptions from leaving it.
#pragma once

#include <cstdio>
#include <exception>

#include "core/failure.hpp"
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

}  // namespace raggedmm
