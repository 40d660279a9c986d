// cp.async: small asynchronous copies from global to shared memory, each thread with addresses of its own.
#pragma once

#include <cstdint>

#include "kernels/isa/mbarrier.cuh"

namespace raggedmm::isa {

RAGGEDMM_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// From global memory that the kernel does not write.
template <class Element>
RAGGEDMM_DEVICE Element load_constant(const Element* address) {
  return __ldg(address);
}

// To 16 aligned bytes of global memory. An `if` would become a branch, with the words' own loads behind it.
RAGGEDMM_DEVICE void store_if(bool stores, void* to, const uint32_t (&words)[4]) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(
                   stores ? 1 : 0),
               "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Copies 16 aligned bytes. If not `reads`, it writes zeros, and `from` may be anything.
RAGGEDMM_DEVICE void copy_or_zero(SharedAddress to, const void* from, bool reads) {
  asm volatile(
      "{.reg .pred zeros; setp.eq.b32 zeros, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, "
      "zeros;}" ::"r"(to),
      "l"(from), "r"(reads ? 1 : 0)
      : "memory");
}

// Copies the first `bytes` of kWords words, which are aligned together, and writes zeros for the rest.
template <uint32_t kWords>
RAGGEDMM_DEVICE void copy_words(SharedAddress to, const void* from, uint32_t bytes) {
  if constexpr (kWords == 4) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  } else {
    static_assert(kWords == 1 || kWords == 2);
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(bytes),
                 "n"(4 * kWords)
                 : "memory");
  }
}

// Keeps a running address, where the compiler would rather multiply each one out.
RAGGEDMM_DEVICE void pin(const uint8_t*& address) { asm volatile("" : "+l"(address)); }

RAGGEDMM_DEVICE void wait_for_thread_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

RAGGEDMM_DEVICE void commit_thread_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest kPending commits.
template <int kPending>
RAGGEDMM_DEVICE void wait_for_thread_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Arrives once all of this thread's copies so far have landed.
RAGGEDMM_DEVICE void arrive_after_thread_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

}  // namespace raggedmm::isa
