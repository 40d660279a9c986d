// The emulator's kernels/isa/tma.cuh.
#pragma once

#include <cstdint>

#include "core/tensor_map.hpp"
#include "kernels/isa/mbarrier.cuh"
#include "machine/tma.hpp"
#include "raggedmm/isa/tensor_map.cuh"

namespace raggedmm::isa {

template <int kRank>
struct Coordinates {
  int32_t at[kRank];
};

inline void prefetch(const void* /*map*/) {}

inline void multicast_box(SharedAddress to, const void* map, Coordinates<3> from, Barrier& barrier,
                          CachePolicy policy, uint16_t blocks) {
  emulator::require(policy != CachePolicy{}, "a load without a cache policy");
  emulator::load_box(to, map, from.at, shared_address(&barrier), blocks);
}
inline void load_box(SharedAddress to, const void* map, Coordinates<3> from, Barrier& barrier,
                     CachePolicy policy) {
  multicast_box(to, map, from, barrier, policy, 1 << emulator::self().rank);
}

inline void load_clipped_box(SharedAddress to, const void* map, Coordinates<5> from, Barrier& barrier,
                             CachePolicy /*policy*/) {
  emulator::load_box(to, map, from.at, shared_address(&barrier), 1 << emulator::self().rank);
}
template <int kRank>
void prefetch_box(const void* /*map*/, Coordinates<kRank> /*from*/) {}

inline void store_box(const void* map, Coordinates<5> to, SharedAddress from, CachePolicy /*policy*/) {
  emulator::store_box(map, to.at, from, false);
}
inline void add_box(const void* map, Coordinates<5> to, SharedAddress from, CachePolicy /*policy*/) {
  emulator::store_box(map, to.at, from, true);
}

}  // namespace raggedmm::isa
