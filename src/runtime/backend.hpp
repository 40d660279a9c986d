// Which family of GEMM kernels a GPU gets.
#pragma once

#include <cstdint>
#include <optional>

#include "core/request.hpp"

namespace raggedmm::runtime {

struct Gpu {
  int32_t index;
  const char* name;
  int major, minor;  // of its compute capability
};

// `wanted` is the value of RAGGEDMM_BACKEND, or null. Throws if that is unknown, or the GPU has no back end.
Backend backend_for(const Gpu& gpu, const char* wanted);

// Gives a GPU request its device's back end, unless it forces a portable variant.
void select_backend(Request& request, std::optional<Backend> of_device);

const char* name_of(Backend backend);

}  // namespace raggedmm::runtime
