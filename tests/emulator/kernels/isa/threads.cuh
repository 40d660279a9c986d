// The emulator's kernels/isa/threads.cuh. These folders come before the library's on the include path.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "machine/barriers.hpp"
#include "machine/cluster.hpp"
#include "machine/keywords.hpp"

#define RAGGEDMM_DEVICE inline

namespace raggedmm::isa {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr uint32_t kAllLanes = ~0U;
inline constexpr int kArchitecture = 90;

// All threads share it, and every kernel can be called through one type of pointer.
template <class Params>
using KernelParameter = const Params&;

inline int thread_index() { return emulator::self().thread; }
inline int lane_index() { return emulator::self().lane(); }
inline int block_size() { return emulator::launch().threads; }
inline int block_index() { return emulator::self().block; }
inline int block_count() { return emulator::launch().blocks; }

// Every lane's value.
template <class Value>
std::array<Value, kWarpSize> gather(const char* instruction, Value value) {
  struct {
    Value value;
    std::array<Value, kWarpSize> all;
  } own{value, {}};
  emulator::together(instruction, own, [&](auto lanes) {
    for (int lane = 0; lane < kWarpSize; ++lane) own.all[lane] = lanes[lane]->value;
    for (auto* lane : lanes) lane->all = own.all;
  });
  return own.all;
}

inline uint32_t lanes_with(const char* instruction, int value, int wanted) {
  uint32_t lanes = 0;
  for (int lane = 0; const int each : gather(instruction, value))
    lanes |= (each == wanted ? 1U : 0U) << lane++;
  return lanes;
}

inline int shuffle(int value, int lane) { return gather("shfl", value)[lane & 31]; }
inline float shuffle(float value, int lane) { return gather("shfl of a float", value)[lane & 31]; }
inline uint64_t shuffle(uint64_t value, int lane) { return gather("shfl of 64 bits", value)[lane & 31]; }
inline void* shuffle(void* global, int lane) { return gather("shfl of a pointer", global)[lane & 31]; }
inline uint32_t shuffle_in_quad(uint32_t value, int lane) {
  return shuffle(static_cast<int>(value), lane_index() / 4 * 4 + lane);
}
inline int shuffle_up(int value, int distance) {
  return shuffle(value, lane_index() - (lane_index() >= distance ? distance : 0));
}
inline float shuffle_xor(float value, int distance) { return shuffle(value, lane_index() ^ distance); }
inline int sum_over_warp(int value) {
  int sum = 0;
  for (const int each : gather("redux", value)) sum += each;
  return sum;
}
inline uint32_t largest_in_warp(uint32_t value) { return std::ranges::max(gather("redux.max", value)); }
inline uint32_t lanes_with_same(int value) { return lanes_with("match", value, value); }
inline uint32_t ballot(bool vote) { return lanes_with("vote", vote ? 1 : 0, 1); }
inline int count_set_bits(uint32_t mask) { return std::popcount(mask); }
inline int lowest_set_bit(uint32_t mask) { return mask == 0 ? -1 : std::countr_zero(mask); }

inline int warp_uniform(int value) {
  emulator::require(lanes_with_same(value) == kAllLanes, "a value that is not uniform, but is said to be");
  return value;
}

// The manual does not say which lane, so it is not the first.
inline bool elect_one() {
  emulator::converge("elect");
  return lane_index() == 5;
}

inline void sync_warp() { emulator::converge("bar.warp.sync"); }
inline void sync_block() { emulator::sync_threads(0, block_size()); }
inline void sync_warpgroup(int warpgroup) { emulator::sync_threads(warpgroup + 1, kWarpgroupSize); }
inline void sync_team(int team, int threads) { emulator::sync_threads(team + 1, threads); }
inline void sync_cluster() { emulator::sync_cluster(); }
inline void sync_cluster_relaxed() { emulator::sync_cluster(); }

template <int kRegisters>
void lower_register_limit() {}
template <int kRegisters>
void raise_register_limit() {}

// Kernels never overlap here.
inline void wait_for_previous_kernel() {}
inline void let_next_kernel_launch() {}

}  // namespace raggedmm::isa
