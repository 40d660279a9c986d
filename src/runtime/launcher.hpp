// The one place where kernels are launched.
#pragma once

#include "runtime/cuda.hpp"
#include "runtime/device.hpp"
#include "runtime/gpu.hpp"
#include "runtime/kernel.hpp"

namespace raggedmm::runtime {

// Keeps a stream's device current for as long as it lives. Throws as Device::get does.
class Launcher {
 public:
  explicit Launcher(const Stream& stream)
      : guard_(stream.device), device_(Device::get(stream.device)), stream_(stream.handle) {}

  [[nodiscard]] Device& device() const { return device_; }

  // A kernel takes one argument. It may start before the previous kernel ends, and must wait for it.
  void launch(const Kernel& kernel, int blocks, void* params) const;

 private:
  DeviceGuard guard_;
  Device& device_;
  void* stream_;
};

}  // namespace raggedmm::runtime
