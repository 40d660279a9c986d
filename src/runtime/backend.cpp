#include "runtime/backend.hpp"

#include <string_view>

#include "core/failure.hpp"

namespace raggedmm::runtime {

Backend backend_for(const Gpu& gpu, const char* wanted) {
  const std::string_view name = wanted == nullptr ? "" : wanted;
  RAGGEDMM_REQUIRE(name.empty() || name == name_of(Backend::kPortable),
                   "RAGGEDMM_BACKEND is '%.64s', expected 'portable' or nothing", wanted);
  if (gpu.major < 8) {
    fail(RAGGEDMM_UNSUPPORTED_DEVICE, "cuda:%d is %s, of compute capability %d.%d, expected 8.0 or later",
         gpu.index, gpu.name, gpu.major, gpu.minor);
  }
  return name.empty() && gpu.major == 9 && gpu.minor == 0 ? Backend::kSm90 : Backend::kPortable;
}

// Where CUDA sees no such device, a plan is Hopper's, and the call itself says what is wrong.
void select_backend(Request& request, std::optional<Backend> of_device) {
  const char* variant = request.tuning.variant;
  const bool is_forced = variant != nullptr && std::string_view(variant).starts_with("portable_") &&
                         std::string_view(variant) != "portable_fp32";
  request.backend = is_forced ? Backend::kPortable : of_device.value_or(Backend::kSm90);
}

const char* name_of(Backend backend) { return backend == Backend::kSm90 ? "sm90" : "portable"; }

}  // namespace raggedmm::runtime
