// Which family of GEMM kernels a GPU gets.
#pragma once

#include <cstdint>
#include <optional>

#include "core/request.hpp"

namespace raggedmm::plan {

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

// What the choice of a kernel knows of a GPU. It is aligned to be atomic without a lock.
struct alignas(8) Target {
  Backend backend = Backend::kSm90;
  int32_t memory_bus_bits = 0;
};

// Gives a GPU request its device's target. A forced portable variant overrides the back end.
void set_target(Request& request, std::optional<Target> of_device);

}  // namespace raggedmm::plan
