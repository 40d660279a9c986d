// A warp's part of a tile: its operands' fragments, and its sums.
#pragma once

#include <cstdint>

#include "kernels/gemm/portable/config.cuh"
#include "kernels/isa/mma.cuh"

namespace raggedmm::portable {

// One MMA step of kExtent rows or columns. ldmatrix takes four matrices of 8 by 8 at a time: for A, both
// halves of the rows come first, and for B, both halves of the reduction.
template <int kExtent, bool kIsLeft>
struct Fragments {
  uint32_t of_square[kExtent / kSquare][4];

  template <bool kIsKMajor>
  RAGGEDMM_DEVICE void load(isa::SharedAddress panel, uint32_t first, int step) {
    const uint32_t lane = isa::lane_index();
    const uint32_t index = first + (kIsLeft ? lane / 8 % 2 : lane / 16) * 8;
    const uint32_t k = (kIsLeft ? lane / 16 : lane / 8 % 2) * 8;
    const uint32_t own = kIsKMajor ? swizzled(index + lane % 8, k * sizeof(uint16_t))
                                   : index / kLineValues * kBoxBytes +
                                         swizzled(k + lane % 8, index % kLineValues * sizeof(uint16_t));
#pragma unroll
    for (int i = 0; i < kExtent / kSquare; ++i) {
      const int along = (kIsKMajor ? step : i) * kSquare * int{sizeof(uint16_t)};
      const int down = (kIsKMajor ? i : step) * kSquare * kLineBytes;
      isa::load_matrices<!kIsKMajor>(of_square[i], panel + (own ^ along) + down);
    }
  }
};

template <class Config, bool kIsLeftKMajor, bool kIsRightKMajor>
struct Operands {
  Fragments<Config::kWarpRows, true> left;
  Fragments<Config::kWarpColumns, false> right;

  RAGGEDMM_DEVICE void load(isa::SharedAddress left_panel, isa::SharedAddress right_panel, int step) {
    left.template load<kIsLeftKMajor>(left_panel, Config::first_row(), step);
    right.template load<kIsRightKMajor>(right_panel, Config::first_column(), step);
  }
};

// A thread has kRows rows, 8 apart, and in each of them kPairs pairs of neighbouring columns, also 8 apart.
template <class Config>
class Sums {
 public:
  static constexpr int kRows = Config::kWarpRows / 8;
  static constexpr int kPairs = Config::kWarpColumns / 8;

  // Within the tile.
  static RAGGEDMM_DEVICE int32_t row(int index) {
    return static_cast<int32_t>(Config::first_row()) + isa::lane_index() / 4 + 8 * index;
  }
  static RAGGEDMM_DEVICE int32_t column(int index) {
    return static_cast<int32_t>(Config::first_column()) + isa::lane_index() % 4 * 2 + index / 2 * 8 +
           index % 2;
  }

  RAGGEDMM_DEVICE float& at(int row, int column) {
    return of_mma_[row / 2][column / 2][row % 2 * 2 + column % 2];
  }

  // Calls visit(row's index, column's index).
  template <class Visitor>
  static RAGGEDMM_DEVICE void for_each(const Visitor& visit) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int column = 0; column < 2 * kPairs; ++column) visit(row, column);
    }
  }

  template <class Operands>
  RAGGEDMM_DEVICE void add_product(const Operands& operands) {
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
#pragma unroll
      for (int turn = 0; turn < kPairs; ++turn) {
        const int j = i % 2 == 0 ? turn : kPairs - 1 - turn;  // so that neighbours share an operand
        const int first = j % 2 * 2;
        isa::mma<Config::kDType>(of_mma_[i][j], operands.left.of_square[i],
                                 &operands.right.of_square[j / 2][first]);
      }
    }
  }

 private:
  float of_mma_[kRows / 2][kPairs][4] = {};
};

}  // namespace raggedmm::portable
