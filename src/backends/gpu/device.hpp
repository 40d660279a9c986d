// What the library keeps for each GPU. All of it is filled in on first use, and safe to share between
// threads. What belongs to a context is kept for the latest one, and set up again when another comes.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>

#include "backends/gpu/cuda.hpp"
#include "kernels/gemm/variants.hpp"
#include "kernels/kernel.hpp"

namespace raggedmm::gpu {

class Device {
 public:
  // The device must be current. Throws if this build has no kernels for it.
  static Device& get(int index);

  // Waits for every device that has been used, and throws what their kernels reported.
  static void check_errors();

  [[nodiscard]] int sm_count() const { return sm_count_; }
  // Whether it has programmatic dependent launch.
  [[nodiscard]] bool starts_kernels_early() const { return major_version_ >= 9; }

  // The context of these three must be current.
  uint32_t* error_word(ContextId context);
  // A variant's kernel, with its shared memory allowed.
  Kernel kernel(int variant, ContextId context);
  // For the other kernels that need more than every kernel may take.
  enum class Large : uint8_t { kRoute, kRouter, kGradientCast, kCount };
  void allow_shared_memory(Large which, const Kernel& kernel, ContextId context);

 private:
  void set_up(int index);
  [[nodiscard]] uint32_t take_errors(int index);

  std::mutex mutex_;
  std::atomic<bool> is_set_up_ = false;
  int sm_count_ = 0;
  int major_version_ = 0;
  uint32_t* error_word_ = nullptr;
  ContextId context_of_error_word_ = 0;
  std::array<std::atomic<ContextId>, kVariants.size()> context_of_kernel_{};
  std::array<std::atomic<ContextId>, static_cast<size_t>(Large::kCount)> context_of_large_{};
};

}  // namespace raggedmm::gpu
