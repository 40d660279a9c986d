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

// The values of RAGGEDMM_BACKEND and RAGGEDMM_SM100, or null.
struct Settings {
  const char* backend = nullptr;
  const char* sm100 = nullptr;
};

// Throws if a setting is unknown, or the GPU has no back end.
Backend backend_for(const Gpu& gpu, const Settings& settings);

// What a user should hear once about that choice, or null.
const char* notice_for(const Gpu& gpu, const Settings& settings);

// Gives a GPU request its device's back end, unless it forces a portable variant.
void select_backend(Request& request, std::optional<Backend> of_device);

const char* name_of(Backend backend);

}  // namespace raggedmm::runtime
