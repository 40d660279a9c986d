// The C entry points that ask about the library, its GPUs and its errors.
#include "api/status.hpp"
#include "backends/cpu/interruption.hpp"
#include "backends/gpu/gpu.hpp"
#include "core/launch_observer.hpp"
#include "raggedmm/raggedmm.h"

using raggedmm::status_of;

raggedmm_status raggedmm_check_device_errors() { return status_of(raggedmm::gpu::check_device_errors); }

raggedmm_status raggedmm_backend(int32_t device, const char** name) {
  return status_of([&] {
    using namespace raggedmm;
    RAGGEDMM_REQUIRE(name != nullptr, "name is NULL, expected a place for a pointer");
    const auto target = gpu::target_of(device);
    if (!target) {
      fail(RAGGEDMM_UNSUPPORTED_DEVICE, "cuda:%d cannot be used: %s", device,
           gpu::built_variants().empty() ? "this raggedmm was built without nvcc"
                                         : "CUDA finds no such GPU, or no driver for CUDA 13");
    }
    *name = name_of(target->backend);
  });
}

void raggedmm_set_launch_observer(raggedmm_launch_observer observer) { raggedmm::launch_observer = observer; }

raggedmm_interrupt_check raggedmm_set_interrupt_check(raggedmm_interrupt_check check) {
  return raggedmm::cpu::set_interrupt_check(check);
}

const char* raggedmm_last_error() { return raggedmm::last_error.data(); }

const char* raggedmm_version() { return RAGGEDMM_VERSION; }

int32_t raggedmm_variant_count() { return static_cast<int32_t>(raggedmm::gpu::built_variants().size()); }

const char* raggedmm_variant_name(int32_t index) {
  return index >= 0 && index < raggedmm_variant_count() ? raggedmm::gpu::built_variants()[index].name
                                                        : nullptr;
}
