// Shared memory, its fences, and atomics.
#pragma once

#include <cstdint>

#include "kernels/isa/threads.cuh"

namespace raggedmm::isa {

// An address in the 32-bit shared window, as instructions and descriptors take it.
using SharedAddress = uint32_t;

// The block's dynamic shared memory, aligned for the 128-byte swizzle.
template <class Storage>
RAGGEDMM_DEVICE Storage& shared_storage() {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory has no initialiser
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

RAGGEDMM_DEVICE SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

// The same place in another block of the cluster.
RAGGEDMM_DEVICE SharedAddress address_in_block(const void* pointer, int rank) {
  SharedAddress mapped = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(shared_address(pointer)), "r"(rank));
  return mapped;
}

// Four 8x8 matrices of 16-bit values, each transposed. Lane l gives the address of row l % 8 of matrix l / 8.
RAGGEDMM_DEVICE void store_matrices_transposed(SharedAddress row, const uint32_t* matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

// The same, not transposed. Each lane has word l % 4 of row l / 4 of each matrix.
RAGGEDMM_DEVICE void store_matrices(SharedAddress row, const uint32_t* matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

template <bool kTransposes = false>
RAGGEDMM_DEVICE void load_matrices(uint32_t (&matrices)[4], SharedAddress row) {
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(row)
                 : "memory");
  }
}

// Orders this thread's accesses to shared memory before later asynchronous ones, such as TMA's.
RAGGEDMM_DEVICE void fence_shared_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// With an arrival between them, these order one block's shared memory for another. A full fence costs far
// more.
RAGGEDMM_DEVICE void release_shared_to_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}
RAGGEDMM_DEVICE void acquire_shared_from_cluster() {
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}

RAGGEDMM_DEVICE void store_shared(SharedAddress to, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

// Hides that a pointer is to a kernel's arguments: the constant cache would serve a warp one address at a
// time.
RAGGEDMM_DEVICE const uint8_t* as_plain_memory(const uint8_t* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

RAGGEDMM_DEVICE int32_t atomic_increment(int32_t* counter) { return atomicAdd(counter, 1); }
RAGGEDMM_DEVICE void atomic_add(int32_t* counter, int32_t amount) { atomicAdd(counter, amount); }
RAGGEDMM_DEVICE void atomic_or(uint32_t* word, uint32_t bits) { atomicOr(word, bits); }

}  // namespace raggedmm::isa
