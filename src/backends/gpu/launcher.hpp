// The one place where kernels are launched.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/gpu/cuda.hpp"
#include "backends/gpu/device.hpp"
#include "backends/gpu/gpu.hpp"
#include "kernels/kernel.hpp"

namespace raggedmm::gpu {

// Keeps a stream's device current for as long as it lives. Throws as Device::get does.
class Launcher {
 public:
  explicit Launcher(const Stream& stream)
      : guard_(stream.device), device_(Device::get(stream.device)), stream_(stream) {}

  [[nodiscard]] int sm_count() const { return device_.sm_count(); }
  [[nodiscard]] uint32_t* error_word() const { return device_.error_word(guard_.context()); }
  [[nodiscard]] Kernel kernel(int variant) const { return device_.kernel(variant, guard_.context()); }
  void allow_shared_memory(Device::Large which, const Kernel& kernel) const {
    device_.allow_shared_memory(which, kernel, guard_.context());
  }

  // A GPU spreads a grid over all of its SMs, so only a small grid leaves some free.
  [[nodiscard]] bool leaves_sms_free() const { return stream_.max_sms > 0 && stream_.max_sms < sm_count(); }
  // For a kernel that works on a grid of any size.
  [[nodiscard]] int allowed_blocks(int64_t wanted) const {
    return static_cast<int>(std::min<int64_t>(wanted, leaves_sms_free() ? stream_.max_sms : kMaxBlocks));
  }

  // A kernel takes one argument. It may start before the previous kernel ends, and must wait for it.
  void launch(const Kernel& kernel, int blocks, void* params) const;

 private:
  DeviceGuard guard_;
  Device& device_;
  Stream stream_;
};

}  // namespace raggedmm::gpu
