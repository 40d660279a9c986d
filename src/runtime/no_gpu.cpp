#include "core/failure.hpp"
#include "runtime/gpu.hpp"

namespace raggedmm::runtime {

std::span<const Variant> built_variants() { return {}; }

void enqueue_grouped_mm(const Request& request, const Choice& /*choice*/, void* /*workspace*/,
                        void* /*stream*/) {
  fail(RAGGEDMM_UNSUPPORTED_DEVICE,
       "mat_a is on cuda:%d, expected the CPU: this raggedmm was built without nvcc, and has no GPU kernels",
       request.device);
}

void check_device_errors() {}

}  // namespace raggedmm::runtime
