// The library's few uses of the CUDA runtime and driver. The driver is looked up at run time, so the library
// loads on a machine that has none.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "core/tensor_map.hpp"

namespace raggedmm::gpu {

void check_cuda(cudaError_t result, const char* what);

// It differs between any two contexts of a process, even between a primary one before and after a reset.
// It is never zero.
using ContextId = unsigned long long;

// Makes a device current for this thread, and puts back what was current before.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

  [[nodiscard]] ContextId context() const { return drivers_id_ + 1; }

 private:
  ContextId drivers_id_ = 0;
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

// The one place where tensor maps are encoded. The spec's device must be current.
TensorMap encode_tensor_map(const TensorMapSpec& spec);

}  // namespace raggedmm::gpu
