#include "backends/gpu/gpu.hpp"
#include "core/failure.hpp"

namespace raggedmm::gpu {

void run(const Steps& /*steps*/, const Stream& stream) {
  fail(RAGGEDMM_UNSUPPORTED_DEVICE,
       "the tensors are on cuda:%d, expected the CPU: this raggedmm was built without nvcc, and has no GPU "
       "kernels",
       stream.device);
}

std::span<const Variant> built_variants() { return {}; }

std::optional<plan::Target> target_of(int32_t /*device*/) { return std::nullopt; }

void check_device_errors() {}

}  // namespace raggedmm::gpu
