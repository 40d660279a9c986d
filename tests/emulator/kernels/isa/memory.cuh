// The emulator's kernels/isa/memory.cuh. Memory is sequentially consistent here, so fences do nothing.
#pragma once

#include <cstdint>

#include "kernels/isa/threads.cuh"
#include "machine/warp_mma.hpp"

namespace raggedmm::isa {

using SharedAddress = uint32_t;

template <class Storage>
Storage& shared_storage() {
  const SharedAddress start = emulator::in_block(emulator::kSharedStart, emulator::self().rank);
  return *reinterpret_cast<Storage*>(emulator::shared_bytes(start, sizeof(Storage)));
}

inline SharedAddress shared_address(const void* pointer) { return emulator::shared_address(pointer); }
inline SharedAddress address_in_block(const void* pointer, int rank) {
  return emulator::in_block(shared_address(pointer), rank);
}

inline void store_matrices_transposed(SharedAddress row, const uint32_t* matrices) {
  emulator::store_matrices(matrices, row, true);
}
inline void store_matrices(SharedAddress row, const uint32_t* matrices) {
  emulator::store_matrices(matrices, row, false);
}
template <bool kTransposes = false>
void load_matrices(uint32_t (&matrices)[4], SharedAddress row) {
  emulator::load_matrices(matrices, row, kTransposes);
}

inline void fence_shared_for_async() {}
inline void release_shared_to_cluster() {}
inline void acquire_shared_from_cluster() {}

inline void store_shared(SharedAddress to, uint32_t word) {
  *reinterpret_cast<uint32_t*>(emulator::shared_bytes(to, sizeof word)) = word;
}

inline const uint8_t* as_plain_memory(const uint8_t* pointer) { return pointer; }

inline int32_t atomic_increment(int32_t* counter) { return (*counter)++; }
inline void atomic_add(int32_t* counter, int32_t amount) { *counter += amount; }
inline void atomic_or(uint32_t* word, uint32_t bits) { *word |= bits; }

}  // namespace raggedmm::isa
