// Tells the caller's observer, if there is one, what runs.
#pragma once

#include <atomic>
#include <cstdint>

#include "raggedmm/raggedmm.h"

namespace raggedmm {

// One for the process, as a framework may run a backward pass on a thread of its own.
inline constinit std::atomic<raggedmm_launch_observer> launch_observer = nullptr;

inline void report_launch(const char* kernel, int32_t blocks) {
  if (const raggedmm_launch_observer observer = launch_observer.load()) observer(kernel, blocks);
}

}  // namespace raggedmm
