// The mainloop for FP8 rows and MXFP4 weights. As in fp8_mainloop.cuh, each block's product is summed on its
// own, and then scaled and added in FP32. The next block's weights are expanded during its MMAs.
//
// A warp's instructions for a block take longer than the MMAs do, and a branch costs as much as a dozen of
// them. So each block is expanded as if its scales were usual, and again later if they are not.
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
    meanwhile(true);
    begin_tile(tile);
    Progress progress{Config::block_count(tile), Config::stage_bytes(tile.rows)};
    wait_for_block(progress);
    float product[kCount] = {};
    // ptxas keeps an MMA's registers until the wait only if nothing assigns to them, so two sets take turns.
    Fragments even{};
    Fragments odd;
#pragma unroll 1
    do {
      add_block(progress, even, odd, product, sums);
      if (progress.blocks_left == 0) break;
      add_block(progress, odd, even, product, sums);
    } while (progress.blocks_left > 0);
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
      of_rows_.advance();
      meanwhile(is_last);
    });
    end_tile();
  }

 private:
  struct Progress {
    int32_t blocks_left;
    uint32_t stage_bytes, stage;
    Fp8Expander expander;
    Fp8Codes codes;
    bool is_expanded;
  };

  RAGGEDMM_DEVICE void begin_tile(const Tile& tile) {
    columns_.begin_tile(tile, Config::strip_column(params_.problem, tile, warpgroup_));
  }

  RAGGEDMM_DEVICE void end_tile() {
    columns_.end_tile();
    of_rows_.advance();
    of_rows_.end_tile();
  }

  RAGGEDMM_DEVICE void wait_for_block(Progress& progress) {
    progress.stage = ring_.wait(progress.stage_bytes);
    columns_.next(progress.codes.scales);
  }

  RAGGEDMM_DEVICE void load_codes(Progress& progress, bool is_prepared) const {
    progress.codes.template load<Config>(strip_ + progress.stage, {}, 0, is_prepared);
  }

  // The last block is its own next one.
  template <int kCount>
  RAGGEDMM_DEVICE void add_block(Progress& progress, Fragments& own, Fragments& next,
                                 float (&product)[kCount], float (&sums)[kCount]) {
    if (!progress.is_expanded) {
      load_codes(progress, params_.scales.right.is_prepared);
      progress.expander.expand(progress.codes, own, [&](int column, float factor) {
#pragma unroll
        for (int i = 0; i < kCount / 2; ++i) sums[i / 2 * 4 + 2 * column + i % 2] *= factor;
      });
    }
    auto& slot = ring_.template slot<0>();
    const uint32_t stage = progress.stage;
    start_fp8_block(product, own, rows_, stage);
    if (--progress.blocks_left > 0) wait_for_block(progress);
    load_codes(progress, false);
    progress.is_expanded = progress.expander.are_usual(progress.codes) && !params_.scales.right.is_prepared;
    progress.expander.expand_usual(progress.codes, next);
#pragma unroll
    for (auto& each : next.of_step) isa::pin(each);

    struct alignas(16) Four {
      float of_row[4];
    };
    // The line has landed, but without this branch ptxas would expand after the MMAs.
    const auto* of_rows = reinterpret_cast<const Four*>(of_rows_.wait() + Config::kFirstRowScale);
    Four factors[kCount / 8];
    constexpr int kEarly = kCount / 8 / 3;  // no more have registers beside the MMAs
#pragma unroll
    for (int i = 0; i < kEarly; ++i) factors[i] = of_rows[4 * i + isa::lane_index() % 4];
    isa::wgmma_wait<0>();
    isa::pin(product);
    ring_.release(slot);
#pragma unroll
    for (int i = kEarly; i < kCount / 8; ++i) factors[i] = of_rows[4 * i + isa::lane_index() % 4];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      sums[i] = isa::multiply_add(product[i], factors[i / 8].of_row[i / 4 % 2 * 2 + i % 2], sums[i]);
    of_rows_.advance();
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
