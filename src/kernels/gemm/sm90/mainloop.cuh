// The mainloop: a warpgroup multiplies its strip of `right` by the tile's rows of `left`.
//
// The product is computed transposed. The strip is the MMA's A, and the rows are its B, because only N can be
// narrow: a tile of 20 tokens costs an N of 32, not an M of 64 or 128.
#pragma once

#include <cstdint>

#include "kernels/device/static_switch.cuh"
#include "kernels/gemm/pipeline/descriptors.cuh"
#include "kernels/gemm/sm90/config.cuh"
#include "kernels/isa/wgmma.cuh"

namespace raggedmm::sm90 {

template <Major kMajor>
using OperandDescriptor = SwizzledDescriptor<kMajor, 0>;

// For a warpgroup that has no part in a tile: keeps the ring turning.
template <class Config, class Meanwhile>
RAGGEDMM_DEVICE void skip_stages(const Tile& tile, uint32_t stage_bytes,
                                 typename Config::Ring::Consumer& ring, const Meanwhile& meanwhile) {
#pragma unroll 1
  for (int32_t block = Config::block_count(tile); block > 0; --block) {
    ring.wait(stage_bytes);
    isa::sync_warp();
    ring.template release<0>();
    meanwhile(block == 1);
  }
}

template <class Config>
class Mainloop {
 public:
  RAGGEDMM_DEVICE Mainloop(const Params& /*params*/, Config::Shared& shared, Config::Ring::Consumer& ring,
                           int warpgroup)
      : ring_(ring),
        strip_(isa::shared_address(shared.pool) + warpgroup * Config::kStripBytes),
        rows_(isa::shared_address(shared.pool) + Config::kLeftOffset) {}

  // Adds the tile's product to `sums`, whose size sets the MMA's N. While each block's MMAs run, it calls
  // meanwhile(is_last_block).
  template <int kCount, class Meanwhile>
  RAGGEDMM_DEVICE void multiply(const Tile& tile, float (&sums)[kCount], const Meanwhile& meanwhile) {
    const int32_t blocks = Config::block_count(tile);
    if (blocks == 0) return;
    const uint32_t stage_bytes = Config::stage_bytes(tile.rows);
    int first_step = Config::leading_zeros(tile) / kMmaDepth;  // steps that are all padding are skipped
    int32_t block = 0;
    isa::pin(sums);
#pragma unroll 1
    do {
      const uint32_t stage = ring_.wait(stage_bytes);
      device::static_switch<0, Config::kRaggedDepth ? kMmasPerBlock : 1>(
          first_step, [&](auto step) { start_block<decltype(step)::value>(sums, stage); });
      first_step = 0;
      isa::wgmma_wait<1>();
      if (block > 0) ring_.template release<1>();
      meanwhile(++block == blocks);
    } while (block < blocks);
    isa::wgmma_wait<0>();
    isa::pin(sums);
    ring_.template release<0>();
  }

  template <class Meanwhile>
  RAGGEDMM_DEVICE void skip(const Tile& tile, const Meanwhile& meanwhile) {
    skip_stages<Config>(tile, Config::stage_bytes(tile.rows), ring_, meanwhile);
  }

 private:
  template <int kFirstStep, int kCount>
  RAGGEDMM_DEVICE void start_block(float (&sums)[kCount], uint32_t stage) const {
    isa::wgmma_fence();
#pragma unroll
    for (int step = kFirstStep; step < kMmasPerBlock; ++step) {
      isa::wgmma<Config::kDType, Config::kRight == Major::kMN, Config::kLeft == Major::kMN>(
          sums, strip_.at(stage, step), rows_.at(stage, step));
    }
    isa::wgmma_commit();
  }

  Config::Ring::Consumer& ring_;
  OperandDescriptor<Config::kRight> strip_;
  OperandDescriptor<Config::kLeft> rows_;
};

}  // namespace raggedmm::sm90
