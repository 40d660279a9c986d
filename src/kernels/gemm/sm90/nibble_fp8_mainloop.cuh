// The mainloop for FP8 rows and MXFP4 weights. As in fp8_mainloop.cuh, each block's product is summed on its
// own, and then scaled and added in FP32. The next block's weights are expanded during its MMAs.
#pragma once

#include <cstdint>

#include "kernels/gemm/sm90/fp8_expander.cuh"
#include "kernels/gemm/sm90/fp8_mainloop.cuh"
#include "kernels/gemm/sm90/lane_scales.cuh"

namespace raggedmm::sm90 {

template <class Config>
class NibbleFp8Mainloop {
 public:
  RAGGEDMM_DEVICE NibbleFp8Mainloop(const Params& params, Config::Shared& shared,
                                    Config::Ring::Consumer& ring, int warpgroup)
      : ring_(ring),
        of_rows_(shared.scales),
        of_weights_(params, shared, warpgroup),
        strip_(shared.pool + warpgroup * Config::kStripBytes),
        rows_(isa::shared_address(shared.pool) + Config::kLeftOffset) {}

  template <int kCount, class Meanwhile>
  RAGGEDMM_DEVICE void multiply(const Tile& tile, float (&sums)[kCount], const Meanwhile& meanwhile) {
    int32_t blocks_left = Config::block_count(tile);
    if (blocks_left == 0) return;
    of_weights_.begin_tile(tile, 0);
    Fp8Expander<Config> expander;
    Fragments next;
    uint32_t stage = 0;
    const auto expand_next = [&] {
      stage = ring_.wait(Config::stage_bytes(tile.rows));
      const bool has_risen = expander.take_scales(of_weights_.take(0).scales);
      expander.expand(strip_ + stage, {}, 0, of_weights_.kind().is_prepared, next);
      return has_risen;
    };
    expand_next();
    float product[kCount] = {};
#pragma unroll 1
    do {
      Fragments fragments = next;
      start_fp8_block(product, fragments, rows_, stage);
      meanwhile(--blocks_left == 0);
      const bool has_risen = blocks_left > 0 && expand_next();
      const auto* line = reinterpret_cast<const Four*>(of_rows_.wait()) + isa::lane_index() % 4;
      isa::wgmma_wait<0>();
      isa::pin(product);
      blocks_left > 0 ? ring_.template release<1>() : ring_.template release<0>();
#pragma unroll
      for (int first = 0; first < kCount; first += 8) {
        const Four factors = line[first / 2];
#pragma unroll
        for (int i = first; i < first + 8; ++i)
          sums[i] = isa::multiply_add(product[i], factors.of_row[i / 4 % 2 * 2 + i % 2], sums[i]);
      }
      of_rows_.advance();
      if (has_risen) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) sums[i] = expander.rescale(i / 2 % 2, sums[i]);
      }
    } while (blocks_left > 0);
    of_rows_.end_tile();
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = expander.finish(i / 2 % 2, sums[i]);
  }

  template <class Meanwhile>
  RAGGEDMM_DEVICE void skip(const Tile& tile, const Meanwhile& meanwhile) {
    skip_fp8_tile<Config>(tile, ring_, of_rows_, meanwhile);
  }

 private:
  struct alignas(16) Four {
    float of_row[4];
  };

  Config::Ring::Consumer& ring_;
  Config::ScaleRing::Reader of_rows_;
  StripScales<Config, ScaleKind::kBytes> of_weights_;
  const uint8_t* strip_;
  OperandDescriptor<Major::kK> rows_;
};

}  // namespace raggedmm::sm90
