// The mainloop for FP8 rows and MXFP4 weights. As in fp8_mainloop.cuh, each block's product is summed on its
// own, and then scaled and added in FP32. The next block's weights are expanded during its MMAs.
#pragma once

#include <cstdint>

#include "kernels/gemm/sm90/fp8_expander.cuh"
#include "kernels/gemm/sm90/fp8_mainloop.cuh"

namespace raggedmm::sm90 {

template <class Config>
class NibbleFp8Mainloop {
 public:
  RAGGEDMM_DEVICE NibbleFp8Mainloop(const Params& params, Config::Shared& shared,
                                    Config::Ring::Consumer& ring, int warpgroup)
      : params_(params),
        ring_(ring),
        columns_(params, shared, warpgroup),
        of_rows_(shared.scales),
        warpgroup_(warpgroup),
        strip_(shared.pool + warpgroup * Config::kStripBytes),
        rows_(isa::shared_address(shared.pool) + Config::kLeftOffset) {}

  template <int kCount, class Meanwhile>
  RAGGEDMM_DEVICE void multiply(const Tile& tile, float (&sums)[kCount], const Meanwhile& meanwhile) {
    if (tile.depth == 0) return;
    begin_tile(tile);
    Progress progress{Config::block_count(tile), ring_.wait(Config::stage_bytes(tile.rows))};
    columns_.next(progress.codes.scales);
    load_codes(progress);
    // ptxas keeps an MMA's registers until the wait only if nothing assigns to them, so two sets take turns.
    Fragments even;
    Fragments odd;
    progress.expander.expand(progress.codes, even);
    float product[kCount] = {};
#pragma unroll 1
    do {
      add_block(tile, progress, even, odd, product, sums, meanwhile);
      if (progress.blocks_left == 0) break;
      add_block(tile, progress, odd, even, product, sums, meanwhile);
    } while (progress.blocks_left > 0);
    ring_.template release<0>();
    end_tile();
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = progress.expander.finish(i / 2 % 2, sums[i]);
  }

  template <class Meanwhile>
  RAGGEDMM_DEVICE void skip(const Tile& tile, const Meanwhile& meanwhile) {
    if (tile.depth == 0) return;
    begin_tile(tile);
    skip_stages<Config>(tile, Config::stage_bytes(tile.rows), ring_, [&](bool is_last) {
      uint32_t unused[1][2];
      columns_.next(unused);
      skip_line();
      meanwhile(is_last);
    });
    end_tile();
  }

 private:
  struct Progress {
    int32_t blocks_left;
    uint32_t stage;
    Fp8Expander expander;
    Fp8Codes codes;
  };

  RAGGEDMM_DEVICE void begin_tile(const Tile& tile) {
    columns_.begin_tile(tile, Config::strip_column(params_.problem, tile, warpgroup_));
  }

  RAGGEDMM_DEVICE void skip_line() {
    of_rows_.wait();
    of_rows_.advance();
  }

  RAGGEDMM_DEVICE void end_tile() {
    if (params_.are_scales_skewed) skip_line();
    columns_.end_tile();
    of_rows_.end_tile();
  }

  RAGGEDMM_DEVICE void load_codes(Progress& progress) const {
    progress.codes.template load<Config>(strip_ + progress.stage, {}, 0, params_.scales.right.is_prepared);
  }

  // The next codes are loaded first, as a load that follows an MMA would wait for it to start. The last block
  // is expanded twice, to no effect.
  template <int kCount, class Meanwhile>
  RAGGEDMM_DEVICE void add_block(const Tile& tile, Progress& progress, Fragments& own, Fragments& next,
                                 float (&product)[kCount], float (&sums)[kCount],
                                 const Meanwhile& meanwhile) {
    const uint32_t stage = progress.stage;
    if (--progress.blocks_left > 0) {
      progress.stage = ring_.wait(Config::stage_bytes(tile.rows));
      columns_.next(progress.codes.scales);
    }
    load_codes(progress);
    start_fp8_block(product, own, rows_, stage);
    const bool has_risen = progress.expander.expand(progress.codes, next);
    meanwhile(progress.blocks_left == 0);

    struct alignas(16) Four {
      float of_row[4];
    };
    const auto* of_rows = reinterpret_cast<const Four*>(of_rows_.wait() + Config::kFirstRowScale);
    isa::wgmma_wait<0>();
    isa::pin(product);
    if (progress.blocks_left > 0) ring_.template release<1>();
#pragma unroll
    for (int first = 0; first < kCount; first += 8) {
      const Four factors = of_rows[first / 2 + isa::lane_index() % 4];
#pragma unroll
      for (int i = first; i < first + 8; ++i)
        sums[i] = isa::multiply_add(product[i], factors.of_row[i / 4 % 2 * 2 + i % 2], sums[i]);
    }
    of_rows_.advance();
    if (!has_risen) [[likely]]
      return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = progress.expander.rescale(i / 2 % 2, sums[i]);
  }

  const Params& params_;
  Config::Ring::Consumer& ring_;
  ColumnScales<Config, true> columns_;
  Config::ScaleRing::Reader of_rows_;
  int warpgroup_;
  const uint8_t* strip_;
  OperandDescriptor<Major::kK> rows_;
};

}  // namespace raggedmm::sm90
