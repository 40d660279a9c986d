// The mainloop for FP8 rows and MXFP4 weights. As in fp8_mainloop.cuh, each block's product is summed on its
// own, and then scaled and added in FP32. The next block's weights are expanded during its MMAs.
#pragma once

#include <cstdint>

#include "kernels/gemm/sm90/fp8_expander.cuh"
#include "kernels/gemm/sm90/fp8_mainloop.cuh"
#include "kernels/gemm/sm90/staged_columns.cuh"

namespace raggedmm::sm90 {

template <class Config>
class NibbleFp8Mainloop {
 public:
  RAGGEDMM_DEVICE NibbleFp8Mainloop(const Params& params, Config::Shared& shared,
                                    Config::Ring::Consumer& ring, int warpgroup)
      : params_(params),
        ring_(ring),
        columns_(params, shared, warpgroup),
        pool_(shared.pool),
        strip_(shared.pool + warpgroup * Config::kStripBytes),
        rows_(isa::shared_address(shared.pool) + Config::kLeftOffset) {}

  template <int kCount, class Meanwhile>
  RAGGEDMM_DEVICE void multiply(const Tile& tile, float (&sums)[kCount], const Meanwhile& meanwhile) {
    if (tile.depth == 0) return;
    columns_.begin_tile(tile, 0);
    Progress progress{Config::block_count(tile), ring_.wait(Config::bytes_with_scales(params_, tile.rows))};
    // ptxas keeps an MMA's registers until the wait only if nothing assigns to them, so two sets take turns.
    Fragments even;
    Fragments odd;
    progress.expander.expand(codes_in(progress.stage), even);
    float product[kCount] = {};
#pragma unroll 1
    do {
      add_block(tile, progress, even, odd, product, sums, meanwhile);
      if (progress.blocks_left == 0) break;
      add_block(tile, progress, odd, even, product, sums, meanwhile);
    } while (progress.blocks_left > 0);
    ring_.template release<0>();
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = progress.expander.finish(i / 2 % 2, sums[i]);
  }

  template <class Meanwhile>
  RAGGEDMM_DEVICE void skip(const Tile& tile, const Meanwhile& meanwhile) {
    skip_stages<Config>(tile, Config::bytes_with_scales(params_, tile.rows), ring_, meanwhile);
  }

 private:
  struct Progress {
    int32_t blocks_left;
    uint32_t stage;
    Fp8Expander expander;
  };

  RAGGEDMM_DEVICE Fp8Codes codes_in(uint32_t stage) {
    Fp8Codes codes;
    codes.load(strip_ + stage, {}, 0, columns_);
    return codes;
  }

  // The next codes are loaded first, as a load that follows an MMA would wait for it to start. The last block
  // is expanded twice, to no effect.
  template <int kCount, class Meanwhile>
  RAGGEDMM_DEVICE void add_block(const Tile& tile, Progress& progress, Fragments& own, Fragments& next,
                                 float (&product)[kCount], float (&sums)[kCount],
                                 const Meanwhile& meanwhile) {
    const uint32_t stage = progress.stage;
    if (--progress.blocks_left > 0)
      progress.stage = ring_.wait(Config::bytes_with_scales(params_, tile.rows));
    const Fp8Codes codes = codes_in(progress.stage);
    start_fp8_block(product, own, rows_, stage);
    const bool has_risen = progress.expander.expand(codes, next);
    meanwhile(progress.blocks_left == 0);
    isa::wgmma_wait<0>();
    isa::pin(product);

    struct alignas(16) Four {
      float of_row[4];
    };
    const auto* of_rows = reinterpret_cast<const Four*>(pool_ + stage + Config::stage_bytes(tile.rows) +
                                                        params_.staging.columns_bytes());
#pragma unroll
    for (int first = 0; first < kCount; first += 8) {
      const Four factors = of_rows[first / 2 + isa::lane_index() % 4];
#pragma unroll
      for (int i = first; i < first + 8; ++i)
        sums[i] = isa::multiply_add(product[i], factors.of_row[i / 4 % 2 * 2 + i % 2], sums[i]);
    }
    isa::sync_warp();
    if (progress.blocks_left > 0) ring_.template release<1>();
    if (!has_risen) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = progress.expander.rescale(i / 2 % 2, sums[i]);
  }

  const Params& params_;
  Config::Ring::Consumer& ring_;
  StripScales<Config, ScaleKind::kBytes> columns_;
  const uint8_t *pool_, *strip_;
  OperandDescriptor<Major::kK> rows_;
};

}  // namespace raggedmm::sm90
