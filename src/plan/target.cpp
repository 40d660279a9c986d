#include "plan/target.hpp"

#include <string_view>

#include "core/failure.hpp"
#include "kernels/gemm/variants.hpp"

namespace raggedmm::plan {

namespace {

std::string_view text_of(const char* variable) { return variable == nullptr ? "" : variable; }

bool is_blackwell(const Gpu& gpu) { return gpu.major == 10; }

}  // namespace

Backend backend_for(const Gpu& gpu, const Settings& settings) {
  const std::string_view name = text_of(settings.backend);
  const std::string_view sm100 = text_of(settings.sm100);
  RAGGEDMM_REQUIRE(sm100.empty() || sm100 == "0" || sm100 == "1",
                   "RAGGEDMM_SM100 is '%.64s', expected 1, 0 or nothing", settings.sm100);
  RAGGEDMM_REQUIRE(name.empty() || name == name_of(Backend::kPortable),
                   "RAGGEDMM_BACKEND is '%.64s', expected 'portable' or nothing", settings.backend);
  if (gpu.major < 8) {
    fail(RAGGEDMM_UNSUPPORTED_DEVICE, "cuda:%d is %s, of compute capability %d.%d, expected 8.0 or later",
         gpu.index, gpu.name, gpu.major, gpu.minor);
  }
  if (!name.empty()) return Backend::kPortable;
  if (is_blackwell(gpu) && sm100 == "1") return Backend::kSm100;
  return gpu.major == 9 && gpu.minor == 0 ? Backend::kSm90 : Backend::kPortable;
}

const char* notice_for(const Gpu& gpu, const Settings& settings) {
  if (!is_blackwell(gpu) || !text_of(settings.backend).empty() || !text_of(settings.sm100).empty())
    return nullptr;
  return "raggedmm: this Blackwell GPU gets the portable kernels, as its own have not yet run on hardware. "
         "`raggedmm check` tests them, and RAGGEDMM_SM100=1 enables them. RAGGEDMM_SM100=0 hides this "
         "notice.\n";
}

// Where CUDA sees no such device, a plan is Hopper's, and the call itself says what is wrong.
void set_target(Request& request, std::optional<Target> of_device) {
  const Target target = of_device.value_or(Target{});
  const Variant* forced = find_variant(request.tuning.variant);
  const bool is_forced =
      forced != nullptr && forced->is_portable() && forced->abilities.dtype != DType::kFloat32;
  request.backend = is_forced ? Backend::kPortable : target.backend;
  request.memory_bus_bits = target.memory_bus_bits;
}

}  // namespace raggedmm::plan
