// What the library keeps for each GPU. All of it is filled in on first use, and safe to share between
// threads.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>

#include "runtime/kernel.hpp"
#include "runtime/variants.hpp"

namespace raggedmm::runtime {

class Device {
 public:
  // The device must be current. Throws if this build has no kernels for it.
  static Device& get(int index);

  // Waits for every device that has been used, and throws what their kernels reported.
  static void check_errors();

  [[nodiscard]] int sm_count() const { return sm_count_; }
  // Whether it has programmatic dependent launch.
  [[nodiscard]] bool starts_kernels_early() const { return major_version_ >= 9; }
  [[nodiscard]] uint32_t* error_word() const { return error_word_; }

  // A variant's kernel, with its shared memory allowed on this device.
  Kernel kernel(int variant);

 private:
  void set_up(int index);
  [[nodiscard]] uint32_t take_errors(int index) const;

  std::mutex set_up_mutex_;
  std::atomic<bool> is_set_up_ = false;
  int sm_count_ = 0;
  int major_version_ = 0;
  uint32_t* error_word_ = nullptr;
  std::array<std::atomic<bool>, kVariants.size()> kernel_is_set_up_{};
};

}  // namespace raggedmm::runtime
