// Asynchronous work that is committed in groups, and waited for by the number of groups that may remain.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>

#include "machine/cluster.hpp"

namespace emulator {

class Groups {
 public:
  void add(Engine engine, const void* sequence, std::function<void()> finish) {
    ++unfinished_.back();
    defer(engine, sequence, [this, &count = unfinished_.back(), finish = std::move(finish)] {
      finish();
      --count;
      waiters_.wake();
    });
  }

  void commit() { unfinished_.push_back(0); }

  void wait_for_all_but(size_t latest, const char* instruction) {
    waiters_.wait_until(instruction, [&] {
      while (unfinished_.size() > 1 && unfinished_.front() == 0) unfinished_.pop_front();
      return unfinished_.size() - 1 <= latest;
    });
  }

 private:
  std::deque<int> unfinished_{0};  // of each committed group, and then of the open one
  Waiters waiters_;
};

}  // namespace emulator
