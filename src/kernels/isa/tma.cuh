// The tensor memory accelerator: asynchronous copies of boxes between global and shared memory.
#pragma once

#include <cstdint>

#include "core/tensor_map.hpp"
#include "kernels/isa/mbarrier.cuh"
#include "raggedmm/isa/tensor_map.cuh"

namespace raggedmm::isa {

// Innermost first.
template <int kRank>
struct Coordinates {
  int32_t at[kRank];
};

RAGGEDMM_DEVICE void prefetch(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

RAGGEDMM_DEVICE void load_box(SharedAddress to, const void* map, Coordinates<3> from, Barrier& barrier,
                              CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(map), "r"(from.at[0]), "r"(from.at[1]), "r"(from.at[2]), "r"(shared_address(&barrier)),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

RAGGEDMM_DEVICE void load_clipped_box(SharedAddress to, const void* map, Coordinates<5> from,
                                      Barrier& barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
      "l"(map), "r"(from.at[0]), "r"(from.at[1]), "r"(from.at[2]), "r"(from.at[3]), "r"(from.at[4]),
      "r"(shared_address(&barrier)), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// Into L2.
RAGGEDMM_DEVICE void prefetch_box(const void* map, Coordinates<5> from) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(map),
               "r"(from.at[0]), "r"(from.at[1]), "r"(from.at[2]), "r"(from.at[3]), "r"(from.at[4])
               : "memory");
}

// Fills `to`, and counts on `barrier`, in every block of the cluster whose bit is set in `blocks`.
RAGGEDMM_DEVICE void multicast_box(SharedAddress to, const void* map, Coordinates<3> from, Barrier& barrier,
                                   CachePolicy policy, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
      "l"(map), "r"(from.at[0]), "r"(from.at[1]), "r"(from.at[2]), "r"(shared_address(&barrier)), "h"(blocks),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

RAGGEDMM_DEVICE void store_box(const void* map, Coordinates<5> to, SharedAddress from, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint "
      "[%0, {%1, %2, %3, %4, %5}], [%6], %7;" ::"l"(map),
      "r"(to.at[0]), "r"(to.at[1]), "r"(to.at[2]), "r"(to.at[3]), "r"(to.at[4]), "r"(from),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

RAGGEDMM_DEVICE void add_box(const void* map, Coordinates<5> to, SharedAddress from, CachePolicy policy) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.bulk_group.L2::cache_hint "
      "[%0, {%1, %2, %3, %4, %5}], [%6], %7;" ::"l"(map),
      "r"(to.at[0]), "r"(to.at[1]), "r"(to.at[2]), "r"(to.at[3]), "r"(to.at[4]), "r"(from),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

}  // namespace raggedmm::isa
