// Ending a long call early, at the caller's wish.
#pragma once

#include <atomic>

#include "raggedmm/raggedmm.h"

namespace raggedmm::cpu {

// For this thread. Returns the one that it replaces.
raggedmm_interrupt_check set_interrupt_check(raggedmm_interrupt_check check);

// Shared by the threads of one loop, which no exception may leave. Only the caller's thread asks the check.
class Interruption {
 public:
  [[nodiscard]] bool is_requested();
  // After the loop.
  void throw_if_requested() const;

 private:
  std::atomic<bool> is_requested_ = false;
};

}  // namespace raggedmm::cpu
