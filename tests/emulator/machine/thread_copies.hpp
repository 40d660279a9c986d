// cp.async. The running thread's copies land together, in order, some time after it commits or waits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// Fills `size` bytes, from the first `count` of the source and then with zeros.
void start_thread_copy(uint32_t to, const void* from, uint32_t size, uint32_t count);
void commit_thread_copies();
void wait_for_thread_copies_but(size_t latest);
void arrive_after_thread_copies(uint32_t barrier);

}  // namespace emulator
