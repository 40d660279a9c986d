// The mainloop for FP8 operands and tall tiles. The rows are the MMA's M, so that a thread has only two of
// them, and needs only two of their scales. Its sums have the bits of Fp8Mainloop's.
//
// A warpgroup has 64 of the rows, and both strips. Waiting for a block's product and scaling it takes longer
// than its MMAs, so it takes three warpgroups to keep the tensor cores busy.
#pragma once

#include <cstdint>

#include "kernels/gemm/sm90/fp8_mainloop.cuh"

namespace raggedmm::sm90 {

// A thread's sums, strip by strip. The MMA's result is not transposed here, so column_of_sum gives a sum's
// row, and row_of_sum its column.
inline constexpr int kSumsInStrip = kMmaRows * kStripColumns / isa::kWarpgroupSize;
using TallSums = float[kStrips * kSumsInStrip];

template <class Config>
class TallMainloop {
 public:
  RAGGEDMM_DEVICE TallMainloop(const Params& params, Config::Shared& shared, int warpgroup)
      : has_squares_(has_square_blocks(params.scales.right.format)),
        ring_(shared.ring),
        scales_(shared.scales),
        place_(ScaleRing::place_of_row(warpgroup * kMmaRows + column_of_sum(0))),
        rows_(isa::shared_address(shared.pool) + Config::kLeftOffset + warpgroup * kMmaRows * kSwizzleBytes),
        strips_(isa::shared_address(shared.pool)) {}

  RAGGEDMM_DEVICE void multiply(const Tile& tile, TallSums& sums) {
    has_squares_ ? multiply<true>(tile, sums) : multiply<false>(tile, sums);
    scales_.end_tile();
  }

  RAGGEDMM_DEVICE void skip(const Tile& tile) {
    skip_fp8_tile<Config>(tile, ring_, scales_, [](bool /*is_last*/) {});
  }

 private:
  using ScaleRing = Config::ScaleRing;
  static constexpr int kQuad = 4;  // of lines of scales, which lie side by side

  // This thread's scales for two blocks.
  template <bool kHasSquares>
  struct Scales {
    struct alignas(2 * sizeof(float)) TwoLines {
      float at[2];
    };
    TwoLines of_row[2];
    TwoLines of_square[kStrips];

    RAGGEDMM_DEVICE void read(const uint32_t* line, uint32_t place) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        of_row[i] = reinterpret_cast<const TwoLines&>(line[place + ScaleRing::place_of_row(8 * i)]);
        if (kHasSquares)
          of_square[i] =
              reinterpret_cast<const TwoLines&>(line[ScaleRing::place_of_row(Config::kMaxRows + i)]);
      }
    }

    [[nodiscard]] RAGGEDMM_DEVICE float factor(int line, int strip, int row) const {
      return of_row[row].at[line] * (kHasSquares ? of_square[strip].at[line] : 1);
    }
  };

  // Issue slots are scarce here. Unrolled over a quad, the loop spends none on the scales' addresses.
  template <bool kHasSquares>
  RAGGEDMM_DEVICE void multiply(const Tile& tile, TallSums& sums) {
    const uint32_t stage_bytes = Config::stage_bytes(tile.rows);
    TallSums product = {};
    bool is_full = false;
#pragma unroll 1
    for (int32_t blocks_left = Config::block_count(tile); blocks_left > 0; blocks_left -= kQuad) {
      const uint32_t* quad = nullptr;
      Scales<kHasSquares> scales;
#pragma unroll
      for (int line = 0; line < kQuad; ++line) {
        if (line >= blocks_left) break;
        start_fp8_block(product, rows_, strips_, ring_.wait(stage_bytes, is_full));

        if (line == 0) quad = scales_.wait();
        if (line % 2 == 0) scales.read(quad + line, place_);
        const float factors[kStrips][2] = {{scales.factor(line % 2, 0, 0), scales.factor(line % 2, 0, 1)},
                                           {scales.factor(line % 2, 1, 0), scales.factor(line % 2, 1, 1)}};
        if (line == kQuad - 1) scales_.advance(kQuad);
        is_full = ring_.is_next_full();

        isa::wgmma_wait<0>();
        isa::pin(product);
        ring_.template release<0>();
#pragma unroll
        for (int i = 0; i < kStrips * kSumsInStrip; ++i)
          sums[i] = isa::multiply_add(product[i], factors[i / kSumsInStrip][i / 2 % 2], sums[i]);
      }
      if (blocks_left < kQuad) scales_.advance(kQuad);
    }
  }

  bool has_squares_;
  Config::Ring::Consumer ring_;
  ScaleRing::Reader scales_;
  uint32_t place_;  // of this thread's first row, among the scales
  OperandDescriptor<Major::kK> rows_, strips_;
};

}  // namespace raggedmm::sm90
