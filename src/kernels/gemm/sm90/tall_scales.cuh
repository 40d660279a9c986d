// How a tall tile's thread scales a block's product. read() runs beside that block's MMAs, and add() after
// them. Both take the line of a chunk of the ring of scales as a constant.
#pragma once

#include <cstdint>

#include "kernels/gemm/pipeline/epilogue.cuh"
#include "kernels/isa/math.cuh"

namespace raggedmm::sm90 {

using namespace pipeline;

// A thread's sums, strip by strip. The MMA's result is not transposed here, so column_of_sum gives a sum's
// row, and row_of_sum its column.
inline constexpr int kSumsInStrip = kMmaRows * kStripColumns / isa::kWarpgroupSize;
using TallSums = float[kStrips * kSumsInStrip];

// Where a row's scales lie along the reduction. Without squares, the columns' are left to the epilogue.
template <class Config, bool kHasSquares>
class RowScales {
 public:
  // `place` is that of the thread's first row.
  RAGGEDMM_DEVICE void read(const uint32_t* chunk, int line, uint32_t place) {
#pragma unroll
    for (int i = 0; i < 2 && line % 2 == 0; ++i) {
      of_row_[i] = reinterpret_cast<const TwoLines&>(chunk[line + place + Ring::place_of_row(8 * i)]);
      if (kHasSquares)
        of_square_[i] =
            reinterpret_cast<const TwoLines&>(chunk[line + Ring::place_of_row(Config::kMaxRows + i)]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i)
      factors_[i / 2][i % 2] =
          of_row_[i % 2].at[line % 2] * (kHasSquares ? of_square_[i / 2].at[line % 2] : 1);
  }

  RAGGEDMM_DEVICE void add(const TallSums& product, TallSums& sums) const {
#pragma unroll
    for (int i = 0; i < kStrips * kSumsInStrip; ++i)
      sums[i] = isa::multiply_add(product[i], factors_[i / kSumsInStrip][i / 2 % 2], sums[i]);
  }

 private:
  using Ring = Config::ScaleRing;
  struct alignas(2 * sizeof(float)) TwoLines {
    float at[2];
  };

  TwoLines of_row_[2];
  TwoLines of_square_[kStrips];
  float factors_[kStrips][2];
};

// In a weight gradient. Without squares, each column has a scale in each block, which doubles the work.
template <class Config, bool kHasSquares>
class RaggedScales {
 public:
  RAGGEDMM_DEVICE void read(const uint32_t* chunk, int line, uint32_t place) {
    line_ = reinterpret_cast<const float*>(chunk) + Ring::place_of_line(line);
    of_row_[0] = line_[place];
    of_row_[1] = line_[place + Ring::place_of_row(8)];
    first_ = kHasSquares ? Four{line_[0], line_[kStripColumns]} : four_at(0);
  }

  RAGGEDMM_DEVICE void add(const TallSums& product, TallSums& sums) const {
    constexpr int kFours = kStrips * kSumsInStrip / 8;
    Four next = first_;
#pragma unroll
    for (int four = 0; four < kFours; ++four) {
      const Four own = next;
      if (!kHasSquares && four + 1 < kFours) next = four_at(four + 1);
#pragma unroll
      for (int i = 8 * four; i < 8 * four + 8; ++i) {
        const float of_column = own.of_column[kHasSquares ? i / kSumsInStrip : i / 4 % 2 * 2 + i % 2];
        sums[i] = isa::multiply_add(product[i], of_row_[i / 2 % 2] * of_column, sums[i]);
      }
    }
  }

 private:
  using Ring = Config::ScaleRing;
  struct alignas(4 * sizeof(float)) Four {
    float of_column[4];
  };

  [[nodiscard]] RAGGEDMM_DEVICE Four four_at(int index) const {
    return reinterpret_cast<const Four*>(line_)[4 * index + isa::lane_index() % 4];
  }

  const float* line_;
  float of_row_[2];
  Four first_;
};

}  // namespace raggedmm::sm90
