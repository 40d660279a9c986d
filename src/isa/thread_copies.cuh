// cp.async: small asynchronous copies from global to shared memory, each thread with addresses of its own.
#pragma once

#include <cstdint>

#include "isa/mbarrier.cuh"

namespace raggedmm::isa {

// Copies 16 aligned bytes. If not `reads`, it writes zeros, and `from` may be anything.
RAGGEDMM_DEVICE void copy_or_zero(SharedAddress to, const void* from, bool reads) {
  asm volatile(
      "{.reg .pred zeros; setp.eq.b32 zeros, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, "
      "zeros;}" ::"r"(to),
      "l"(from), "r"(reads ? 1 : 0)
      : "memory");
}

// Copies the first `bytes` of an aligned word, and writes zeros for the rest.
RAGGEDMM_DEVICE void copy_word(SharedAddress to, const void* from, uint32_t bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

RAGGEDMM_DEVICE void wait_for_thread_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Arrives once all of this thread's copies so far have landed.
RAGGEDMM_DEVICE void arrive_after_thread_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

}  // namespace raggedmm::isa
