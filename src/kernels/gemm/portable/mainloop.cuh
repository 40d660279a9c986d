// The mainloop for 16-bit operands. Every thread copies, loads fragments and multiplies. Copies run stages
// ahead of the MMAs, and fragments one step ahead.
#pragma once

#include <cstdint>

#include "kernels/gemm/portable/panel_loader.cuh"
#include "kernels/gemm/portable/sums.cuh"

namespace raggedmm::portable {

// The place of the stage after the one at `offset`.
template <class Config>
RAGGEDMM_DEVICE uint32_t next_stage(uint32_t offset) {
  return offset == Config::kRingBytes - Config::kRingStageBytes ? 0 : offset + Config::kRingStageBytes;
}

template <class Config, bool kIsLeftKMajor, bool kIsRightKMajor>
RAGGEDMM_DEVICE void multiply(const Problem& problem, const Tile& tile, Sums<Config>& sums) {
  const isa::SharedAddress ring = isa::shared_address(isa::shared_storage<typename Config::Shared>().bytes);
  PanelLoader<Config::kRows, kIsLeftKMajor> left(
      Source::left(problem, tile, sizeof(uint16_t), kIsLeftKMajor));
  ColumnLoader<Config, kIsRightKMajor> right(problem, tile);
  int32_t unloaded = tile.depth;
  uint32_t written = 0;
  const auto load_stage = [&] {
    if (unloaded > 0) {
      left.load_next(ring + written, unloaded);
      right.load_next(ring + written + Config::kRightOffset, unloaded);
    }
    isa::commit_thread_copies();
    unloaded -= kLineValues;
    written = next_stage<Config>(written);
  };
  // Once every warp is here, the oldest stage has landed, and the one before it has been read.
  const auto turn_ring = [] {
    isa::wait_for_thread_copies_but<Config::kStages - 2>();
    isa::sync_block();
  };

#pragma unroll 1
  for (int stage = 0; stage < Config::kStages - 1; ++stage) load_stage();
  turn_ring();
  Operands<Config, kIsLeftKMajor, kIsRightKMajor> operands[2];
  uint32_t read = 0;
  operands[0].load(ring, ring + Config::kRightOffset, 0);
#pragma unroll 1
  for (int32_t depth = tile.depth; depth > 0; depth -= kLineValues) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step == kSteps - 1) {
        turn_ring();
        read = next_stage<Config>(read);
      }
      // The very last of these are never used.
      operands[(step + 1) % 2].load(ring + read, ring + read + Config::kRightOffset, (step + 1) % kSteps);
      sums.add_product(operands[step % 2]);
      if (step == 0) load_stage();
    }
  }
}

}  // namespace raggedmm::portable
