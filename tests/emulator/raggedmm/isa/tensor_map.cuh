// The emulator's raggedmm/isa/tensor_map.cuh.
#pragma once

#include <cstdint>

#include "machine/keywords.hpp"
#include "machine/tma.hpp"

namespace raggedmm::isa {

inline uint64_t linear_block_index() { return emulator::self().block; }

inline void replace_address(const void* map, const void* address) {
  emulator::map_to_change(map).base = address;
}

template <int kIndex>
void replace_extent(const void* map, uint32_t elements) {
  emulator::map_to_change(map).extents[kIndex] = elements;
}

template <int kIndex>
void replace_stride(const void* map, uint64_t bytes) {
  emulator::map_to_change(map).strides[kIndex] = bytes;
}

inline void commit_copies() { emulator::bulk_copies().commit(); }

template <int kPending>
void wait_for_copy_reads() {
  emulator::bulk_copies().wait_for_all_but(kPending, "its bulk copies");
}

inline void fence_block() {}
inline void release_tensor_maps() { emulator::release_maps(); }
inline void acquire_tensor_map(const void* map) { emulator::acquire_map(map); }

}  // namespace raggedmm::isa
