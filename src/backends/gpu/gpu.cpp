#include "backends/gpu/gpu.hpp"

#include "backends/gpu/steps.hpp"

namespace raggedmm::gpu {

void run(const Steps& steps, const Stream& stream) {
  if (steps.empty()) return;
  const Launcher launcher(stream);
  for (const Step& step : steps) std::visit([&](const auto& own) { enqueue(own, launcher); }, step);
}

std::span<const Variant> built_variants() { return kVariants; }

void check_device_errors() { Device::check_errors(); }

}  // namespace raggedmm::gpu
