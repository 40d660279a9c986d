// The barriers that threads meet at, and the mbarriers in shared memory.
#pragma once

#include <cstdint>
#include <source_location>

namespace emulator {

void sync_threads(int barrier, int threads);
void sync_cluster();

// These take an mbarrier's shared address. It is named after the line that initialises it.
void init_barrier(uint32_t address, int arrivals, const std::source_location& where);
void arrive(uint32_t address, uint32_t expected_bytes = 0);
void count_bytes(uint32_t address, uint32_t bytes);
bool is_complete(uint32_t address, uint32_t parity);
void wait(uint32_t address, uint32_t parity);

}  // namespace emulator
