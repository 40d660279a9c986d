// Who a thread is, and how threads, blocks and kernels meet.
//
// The isa/ folders are the only places with inline PTX or CUDA built-ins: one function for each instruction.
#pragma once

#include <cstdint>

#define RAGGEDMM_DEVICE __device__ __forceinline__

namespace raggedmm::isa {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr uint32_t kAllLanes = ~0U;

#ifdef __CUDA_ARCH__
inline constexpr int kArchitecture = __CUDA_ARCH__ / 10;  // 90 for sm_90
#else
inline constexpr int kArchitecture = 0;
#endif

// A kernel's one parameter. The tests' emulator passes it by reference.
template <class Params>
using KernelParameter = Params;

RAGGEDMM_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
RAGGEDMM_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
RAGGEDMM_DEVICE int block_size() { return static_cast<int>(blockDim.x); }
RAGGEDMM_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
RAGGEDMM_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

RAGGEDMM_DEVICE int shuffle(int value, int lane) { return __shfl_sync(kAllLanes, value, lane); }
RAGGEDMM_DEVICE float shuffle(float value, int lane) { return __shfl_sync(kAllLanes, value, lane); }
RAGGEDMM_DEVICE uint64_t shuffle(uint64_t value, int lane) { return __shfl_sync(kAllLanes, value, lane); }
RAGGEDMM_DEVICE void* shuffle(void* global, int lane) {
  return __cvta_global_to_generic(shuffle(reinterpret_cast<uint64_t>(global), lane));
}
RAGGEDMM_DEVICE uint32_t shuffle_in_quad(uint32_t value, int lane) {
  return __shfl_sync(kAllLanes, value, lane, 4);
}
RAGGEDMM_DEVICE int shuffle_up(int value, int distance) { return __shfl_up_sync(kAllLanes, value, distance); }
RAGGEDMM_DEVICE float shuffle_xor(float value, int distance) {
  return __shfl_xor_sync(kAllLanes, value, distance);
}
RAGGEDMM_DEVICE int sum_over_warp(int value) {
  return static_cast<int>(__reduce_add_sync(kAllLanes, static_cast<uint32_t>(value)));
}
RAGGEDMM_DEVICE uint32_t largest_in_warp(uint32_t value) { return __reduce_max_sync(kAllLanes, value); }
RAGGEDMM_DEVICE uint32_t lanes_with_same(int value) { return __match_any_sync(kAllLanes, value); }
RAGGEDMM_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote ? 1 : 0); }
RAGGEDMM_DEVICE int count_set_bits(uint32_t mask) { return __popc(mask); }
RAGGEDMM_DEVICE int lowest_set_bit(uint32_t mask) { return __ffs(static_cast<int>(mask)) - 1; }

// For a value that all lanes hold: tells the compiler so, which lets it use the warp's uniform registers.
RAGGEDMM_DEVICE int warp_uniform(int value) { return shuffle(value, 0); }

// True in one lane of a converged warp, always the same one.
RAGGEDMM_DEVICE bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

RAGGEDMM_DEVICE void sync_warp() { __syncwarp(); }
RAGGEDMM_DEVICE void sync_block() { __syncthreads(); }

// Barrier 0 belongs to sync_block.
RAGGEDMM_DEVICE void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(kWarpgroupSize) : "memory");
}
RAGGEDMM_DEVICE void sync_team(int team, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "r"(threads) : "memory");
}

RAGGEDMM_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// It orders no memory but barrier initialisation that fence_barrier_init has released.
RAGGEDMM_DEVICE void sync_cluster_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <int kRegisters>
RAGGEDMM_DEVICE void lower_register_limit() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
RAGGEDMM_DEVICE void raise_register_limit() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Programmatic dependent launch. A kernel touches no global memory before it has waited, unless the host
// tells it that it follows one of the library's, which lets the next launch only once it has itself waited.
// Older GPUs start no kernel early.
RAGGEDMM_DEVICE void wait_for_previous_kernel() {
  if constexpr (kArchitecture >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}
RAGGEDMM_DEVICE void let_next_kernel_launch() {
  if constexpr (kArchitecture >= 90) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

}  // namespace raggedmm::isa
