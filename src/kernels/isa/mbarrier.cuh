// Barriers in shared memory that count arrivals and bytes.
#pragma once

#include <cstdint>

#include "kernels/isa/memory.cuh"

namespace raggedmm::isa {

struct Barrier {
  uint64_t state;
};

// One elected thread should initialise them all, at constant addresses. Lanes that each take one do so in
// turn, and compute-sanitizer, which counts the instructions, then has too small a table and may hang.
RAGGEDMM_DEVICE void init(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals)
               : "memory");
}

template <int kCount>
RAGGEDMM_DEVICE void init(Barrier (&barriers)[kCount], int arrivals) {
#pragma unroll
  for (Barrier& barrier : barriers) init(barrier, arrivals);
}

RAGGEDMM_DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// These take a predicate because a branch on the lane would cost the caller its uniform registers.
RAGGEDMM_DEVICE void arrive(Barrier& barrier, bool arrives = true) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
                   shared_address(&barrier)),
               "r"(arrives ? 1 : 0)
               : "memory");
}

RAGGEDMM_DEVICE void arrive_in_block(Barrier& barrier, int rank, bool arrives) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
                   address_in_block(&barrier, rank)),
               "r"(arrives ? 1 : 0)
               : "memory");
}

RAGGEDMM_DEVICE void arrive_expecting(Barrier& barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(bytes)
               : "memory");
}

RAGGEDMM_DEVICE void arrive_expecting_in_block(Barrier& barrier, uint32_t bytes, int rank) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(address_in_block(&barrier, rank)),
      "r"(bytes)
      : "memory");
}

// Writes 16 bytes into a block of the cluster, and counts them on that block's `barrier`.
RAGGEDMM_DEVICE void send_to_block(void* destination, const int32_t* words, Barrier& barrier, int rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          address_in_block(destination, rank)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(address_in_block(&barrier, rank))
      : "memory");
}

RAGGEDMM_DEVICE bool is_complete(Barrier& barrier, uint32_t parity) {
  uint32_t done = 0;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done)
               : "r"(shared_address(&barrier)), "r"(parity)
               : "memory");
  return done != 0;
}

// As is_complete, but the answer may come late rather than be no. False unless it `asks`.
RAGGEDMM_DEVICE bool try_wait(Barrier& barrier, uint32_t parity, bool asks) {
  uint32_t done = 0;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0; @p mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
      "selp.b32 %0, 1, 0, p;}"
      : "=r"(done)
      : "r"(shared_address(&barrier)), "r"(parity), "r"(asks ? 1 : 0)
      : "memory");
  return done != 0;
}

// Returns once the phase with this parity is complete.
RAGGEDMM_DEVICE void wait(Barrier& barrier, uint32_t parity) {
#ifdef RAGGEDMM_BOUNDED_WAITS
  // For testing kernels: a deadlock traps after 2^22 tries instead of hanging.
  asm volatile(
      "{.reg .pred done, spent; .reg .u32 tries; mov.u32 tries, 0;"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @done bra out;"
      "add.u32 tries, tries, 1; setp.eq.u32 spent, tries, 0x400000; @!spent bra again; trap; out:}" ::"r"(
          shared_address(&barrier)),
      "r"(parity)
      : "memory");
#else
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
      "again;}" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
#endif
}

}  // namespace raggedmm::isa
