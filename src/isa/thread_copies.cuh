// cp.async: small asynchronous copies from global to shared memory, each thread with addresses of its own.
#pragma once

#include <cstdint>

#include "isa/mbarrier.cuh"

namespace raggedmm::isa {

// Copies 4, 8 or 16 aligned bytes. If not `reads`, it writes zeros, and `from` may be anything.
template <int kBytes>
RAGGEDMM_DEVICE void copy_or_zero(SharedAddress to, const void* from, bool reads) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(reads ? kBytes : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
                 "r"(reads ? kBytes : 0)
                 : "memory");
  }
}

RAGGEDMM_DEVICE void commit_thread_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all but this thread's latest kPending groups have landed.
template <int kPending>
RAGGEDMM_DEVICE void wait_for_thread_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Arrives once all of this thread's copies so far have landed.
RAGGEDMM_DEVICE void arrive_after_thread_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

}  // namespace raggedmm::isa
