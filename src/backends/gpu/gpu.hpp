// The GPU back end. In a build without CUDA, no_gpu.cpp stands in for it.
#pragma once

#include <optional>
#include <span>

#include "backends/step.hpp"
#include "kernels/gemm/variants.hpp"
#include "plan/target.hpp"

namespace raggedmm::gpu {

void run(const Steps& steps, const Stream& stream);

std::span<const Variant> built_variants();

// None if CUDA sees no such device. It starts no context. Throws as plan::backend_for does.
std::optional<plan::Target> target_of(int32_t device);

void check_device_errors();

}  // namespace raggedmm::gpu
