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
  // Round each thread's share of a loop whose items may be long. The caller's thread may run out of them
  // first, and then goes on asking until the others have.
  void begin_share() { ++unfinished_shares_; }
  void end_share();
  // After the loop.
  void throw_if_requested() const;

 private:
  std::atomic<bool> is_requested_ = false;
  std::atomic<int> unfinished_shares_ = 0;
};

}  // namespace raggedmm::cpu
