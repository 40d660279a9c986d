// Adds the bias, and writes a tile straight from its registers.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/elements.cuh"
#include "kernels/gemm/portable/sums.cuh"
#include "kernels/isa/narrow_floats.cuh"

namespace raggedmm::portable {

template <class Config>
RAGGEDMM_DEVICE void add_bias(const Problem& problem, const Tile& tile, Sums<Config>& sums) {
  using Own = Sums<Config>;
  const bool is_up = Config::has_up(problem) && Config::first_column() >= kLineValues;
  const Matrix& matrix = is_up ? problem.up_bias : problem.bias;
  if (matrix.data == nullptr || tile.is_blank != 0) return;
  const device::Elements<Config::kDType> bias(matrix.data, problem.bias_dtype);
  const int32_t first = tile.first_column - (is_up ? kLineValues : 0);
  float of_column[2 * Own::kPairs];
#pragma unroll
  for (int j = 0; j < 2 * Own::kPairs; ++j) {
    const int32_t column = std::min(first + Own::column(j), tile.columns - 1);
    of_column[j] = bias.widen(bias.load_bits(matrix.offset(tile.group, 0, column)));
  }
  Own::for_each([&](int i, int j) { sums.at(i, j) += of_column[j]; });
}

template <class Config>
RAGGEDMM_DEVICE void store(const Problem& problem, const Tile& tile, Sums<Config>& sums) {
  using Own = Sums<Config>;
  add_bias(problem, tile, sums);
  const Matrix own = problem.out.of(tile.group);
  const device::Elements<Config::kDType> out(own.data, problem.out_dtype);
  const int64_t first =
      own.offset(tile.group, tile.first_row + Own::row(0), tile.first_column + Own::column(0));
  const auto is_inside = [&](int i, int j) {
    return Own::row(i) < tile.rows && Own::column(j) < tile.columns - tile.first_column;
  };

  const auto address = reinterpret_cast<uintptr_t>(own.data);
  const bool has_pairs =
      own.column_stride == 1 &&
      (address / sizeof(uint16_t) | own.group_stride | own.row_stride | tile.columns) % 2 == 0;
  if (has_pairs && !out.is_wide && !problem.accumulate) {
    uint32_t* pairs = static_cast<uint32_t*>(own.data) + first / 2;
    Own::for_each([&](int i, int j) {
      const int across = 2 * j;
      if (j % 2 == 0 && is_inside(i, j))
        pairs[own.row_stride * 4 * i + across] =
            isa::round_pair<Config::kDType>(sums.at(i, j), sums.at(i, j + 1));
    });
    return;
  }
  Own::for_each([&](int i, int j) {
    if (!is_inside(i, j)) return;
    const int64_t at = first + own.offset(0, Own::row(i) - Own::row(0), Own::column(j) - Own::column(0));
    out.store(at, sums.at(i, j) + out.widen(problem.accumulate ? out.load_bits(at) : out.minus_zero()));
  });
}

}  // namespace raggedmm::portable
