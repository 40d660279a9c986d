// Blackwell's tensor memory and MMAs, from the PTX manual. `group` is the instruction's cta_group.
#pragma once

#include <cstdint>
#include <span>

namespace emulator {

// By a whole warp.
void allocate_tensor_memory(int group, uint32_t slot, uint32_t columns);
void free_tensor_memory(uint32_t address, uint32_t columns);

// The shape .16x256b. The registers are poison until the wait.
void start_tensor_load(std::span<float> registers, uint32_t address);
void wait_for_tensor_loads();

// Each of the rest starts its work once for each thread that calls it.

// The shape .32x128b.warpx4.
void start_tensor_copy(int group, uint32_t to, uint64_t descriptor);

struct TensorMma {
  enum Kind : uint8_t { kF16, kMxF8F6F4, kMxF4, kMxF4NvF4 };

  int group;
  Kind kind;
  int scale_block;  // 16 or 32, or zero for kF16
  uint32_t d;
  uint64_t a, b;
  uint32_t instruction;
  uint32_t a_scales, b_scales;
  bool adds;
};

void start_tensor_mma(const TensorMma& mma);

// `blocks` has a bit for each block on whose `barrier` it arrives.
void commit_tensor_work(uint32_t barrier, uint32_t blocks);

}  // namespace emulator
