#include "backends/cpu/interruption.hpp"

#include <chrono>
#include <optional>
#include <thread>
#include <utility>

#include "core/failure.hpp"

namespace raggedmm::cpu {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kInterval{100};

thread_local raggedmm_interrupt_check thread_check = nullptr;
// None until the first loop, so that a GPU call reads no clock.
thread_local std::optional<Clock::time_point> last_asked;

bool is_time_to_ask() {
  const Clock::time_point now = Clock::now();
  if (!last_asked) last_asked = now;
  if (now - *last_asked < kInterval) return false;
  last_asked = now;
  return true;
}

}  // namespace

raggedmm_interrupt_check set_interrupt_check(raggedmm_interrupt_check check) {
  last_asked.reset();
  return std::exchange(thread_check, check);
}

bool Interruption::is_requested() {
  if (is_requested_.load(std::memory_order_relaxed)) return true;
  if (thread_check == nullptr || !is_time_to_ask()) return false;
  is_requested_ = thread_check() != 0;
  return is_requested_;
}

void Interruption::end_share() {
  --unfinished_shares_;
  while (thread_check != nullptr && unfinished_shares_ > 0 && !is_requested()) std::this_thread::yield();
}

void Interruption::throw_if_requested() const {
  if (is_requested_)
    fail(RAGGEDMM_INTERRUPTED, "the call was interrupted, and its outputs are partly written");
}

}  // namespace raggedmm::cpu
