// The mainloop for FP8 operands and tall tiles. The rows are the MMA's M, so that a thread has only two of
// them, and needs only two of their scales. Its sums have the bits of Fp8Mainloop's.
//
// A warpgroup has up to two parts of a tile, of 64 rows by 128 columns. While it scales one part's product,
// the other warpgroup has the tensor cores.
//
//   256 rows by a strip        fused: 128 rows by gate and up
//   | 0, first  |              | 0, first | 0, second |
//   | 1, first  |              | 1, first | 1, second |
//   | 0, second |
//   | 1, second |
#pragma once

#include <cstdint>

#include "sm90/fp8_mainloop.cuh"

namespace raggedmm::sm90 {

inline constexpr int kPartSums = kMmaRows * kFp8Block / isa::kWarpgroupSize;

template <class Config>
struct Parts {
  static constexpr bool kAreSideBySide = Config::kStrips == 2;

  static RAGGEDMM_DEVICE int32_t first_row(int warpgroup, int part) {
    return (warpgroup + (kAreSideBySide ? 0 : part * kWarpgroups)) * kMmaRows;
  }
  static RAGGEDMM_DEVICE int count(const Problem& problem, const Tile& tile, int warpgroup) {
    if (Config::strip_column(problem, tile, 0) >= tile.columns || first_row(warpgroup, 0) >= tile.rows)
      return 0;
    return first_row(warpgroup, 1) < tile.rows ? 2 : 1;
  }
};

template <class Config>
class TallMainloop {
 public:
  RAGGEDMM_DEVICE TallMainloop(const QuantizedParams& params, Config::Shared& shared,
                               Config::Ring::Consumer& ring, int warpgroup)
      : has_squares_(Own::kAreSideBySide || params.scales.right.format == Format::kFp8Squares),
        ring_(ring),
        scales_(shared.scales),
        place_(Config::ScaleRing::place_of(Own::first_row(warpgroup, 0) + column_of_sum(0))),
        rows_(isa::shared_address(shared.pool) + Config::kLeftOffset +
              Own::first_row(warpgroup, 0) * kSwizzleBytes),
        strip_(isa::shared_address(shared.pool)) {}

  // It calls meanwhile() while the second block's MMAs run.
  template <int kParts, class Meanwhile>
  RAGGEDMM_DEVICE void multiply(const Tile& tile, float (&sums)[kParts][kPartSums],
                                const Meanwhile& meanwhile) {
    const int32_t blocks = Config::block_count(tile);
    const uint32_t stage_bytes = Config::stage_bytes(tile.rows);
    float product[kPartSums] = {};
#pragma unroll 1
    for (int32_t block = 0; block < blocks; ++block) {
      const uint32_t stage = ring_.wait(stage_bytes);
      const float* line = nullptr;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        start_fp8_block(product, rows_, stage + Own::first_row(0, part) * kSwizzleBytes, strip_,
                        stage + (Own::kAreSideBySide ? part * Config::kStripBytes : 0));
        if (part == 0 && block == 1) meanwhile();
        if (part == 0) line = reinterpret_cast<const float*>(scales_.wait());
        const Factors factors = factors_of(line, part);
        if (part == kParts - 1) scales_.advance();

        isa::wgmma_wait<0>();
        isa::pin(product);
        if (part == kParts - 1) ring_.template release<0>();
#pragma unroll
        for (int i = 0; i < kPartSums; ++i)
          sums[part][i] =
              isa::multiply_add(product[i], factors.of[i * kSquares / kPartSums][i / 2 % 2], sums[part][i]);
      }
    }
    scales_.end_tile();
  }

  RAGGEDMM_DEVICE void skip(const Tile& tile) {
    skip_fp8_tile<Config>(tile, ring_, scales_, [](bool /*is_last*/) {});
  }

 private:
  using Own = Parts<Config>;
  static constexpr int kSquares = Own::kAreSideBySide ? 2 : 1;  // that a part's columns may lie in

  struct Factors {
    float of[kSquares][2];
  };

  [[nodiscard]] RAGGEDMM_DEVICE Factors factors_of(const float* line, int part) const {
    Factors factors;
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const float of_square =
          has_squares_ ? line[Config::kScaledRows + (Own::kAreSideBySide ? 2 * part + square : 0)] : 1;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        factors.of[square][i] =
            line[place_ + Config::ScaleRing::place_of(Own::first_row(0, part) + 8 * i)] * of_square;
    }
    isa::pin(factors.of[0]);
    isa::pin(factors.of[kSquares - 1]);
    return factors;
  }

  bool has_squares_;
  Config::Ring::Consumer& ring_;
  Config::ScaleRing::Reader scales_;
  uint32_t place_;  // of this thread's first row, in a line of scales
  OperandDescriptor<Major::kK> rows_, strip_;
};

}  // namespace raggedmm::sm90
