// From MXFP4 weights to E4M3, in the registers of an FP8 MMA's A. A thread has two columns, and of each 32
// elements, the four from 4t on and the four from 16 + 4t on.
//
// A block's scale goes into a table of its eight magnitudes, relative to a ceiling: an exponent for the
// column that none of its scales so far is above. The sums count in units of that, and so need no more
// scaling than an FP8 product's. E4M3 holds the magnitudes exactly down to 14 below the ceiling, and rounds
// them from there on.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/gemm/sm90/expanders.cuh"

namespace raggedmm::sm90 {

template <class Config>
class Fp8Expander {
 public:
  // Takes the next 128 elements' scales: this lane's block of either column. If it returns true, then the
  // sums of all earlier elements must go through rescale().
  RAGGEDMM_DEVICE bool take_scales(const uint32_t (&codes)[2]) {
    constexpr uint32_t kMaxNormalDrop = 11;
    const uint32_t drops[] = {ceilings_[0] - codes[0], ceilings_[1] - codes[1]};
    if (isa::ballot(std::max(drops[0], drops[1]) > kMaxNormalDrop) != 0) {
#pragma unroll
      for (int column = 0; column < 2; ++column) take_unusual(column, codes[column]);
      return true;
    }
#pragma unroll
    for (int column = 0; column < 2; ++column)
      tables_[column] = {0x6C68'6000 - drops[column] * 0x0808'0800,
                         0x7C78'7470 - drops[column] * 0x0808'0808};
    return false;
  }

  // `chunk` counts the 128 elements in a line of the strip.
  RAGGEDMM_DEVICE void expand(const uint8_t* strip, OwnLines lines, int chunk, bool is_prepared,
                              Fragments& fragments) const {
    const uint32_t t = isa::lane_index() % 4;
    if (is_prepared) {
      return for_each_run(
          strip, lines, chunk, fragments, [&](const uint8_t* run, const Table& table, int half) {
            struct alignas(8) Words {
              uint32_t even, odd;
            };
            const Words words = reinterpret_cast<const Words*>(run)[t % 2];
            const auto pair_of = [&](uint32_t word) {
              return t < 2 ? device::expand_prepared(word, 2 * half)
                           : device::expand_prepared(word, 2 * half + 1);
            };
            const uint32_t magnitudes = (pair_of(words.even) >> 6 | pair_of(words.odd) << 2) & 0x0707'0707;
            return table.look_up(magnitudes | magnitudes >> 12,
                                 isa::permute_bytes(pair_of(words.even), pair_of(words.odd), 0x7531));
          });
    }
    for_each_run(strip, lines, chunk, fragments, [&](const uint8_t* run, const Table& table, int half) {
      const uint32_t codes = reinterpret_cast<const uint16_t*>(run)[4 * half + t];
      return table.look_up(codes & 0x7777, isa::permute_bytes(codes * 16, codes, 0x5140));
    });
  }

  // For a sum of that column.
  [[nodiscard]] RAGGEDMM_DEVICE float rescale(int column, float sum) const {
    return sum * power_of(-static_cast<int32_t>(rises_ >> 8 * column & 0xFF));
  }
  [[nodiscard]] RAGGEDMM_DEVICE float finish(int column, float sum) const {
    return sum * power_of(-kTopBits) * from_e8m0(ceilings_[column]);
  }

 private:
  static constexpr int kTopBits = 6;   // at the ceiling, a code of 6 becomes 384
  static constexpr int kHeadroom = 2;  // so that a ceiling seldom rises again

  struct Table {
    uint32_t low, high;

    // From four nibbles, and the top bits of four bytes.
    [[nodiscard]] RAGGEDMM_DEVICE uint32_t look_up(uint32_t magnitudes, uint32_t signs) const {
      return isa::permute_bytes(low, high, magnitudes) | (signs & 0x8080'8080);
    }
  };

  static RAGGEDMM_DEVICE float power_of(int32_t exponent) {
    return float_of(std::max(127 + exponent, 0) << 23);
  }

  RAGGEDMM_DEVICE void take_unusual(int column, uint32_t code) {
    uint32_t largest = 0;
#pragma unroll
    for (int block = 0; block < 4; ++block) largest = std::max(largest, isa::shuffle_in_quad(code, block));
    const uint32_t old = ceilings_[column];
    if (largest > old) ceilings_[column] = std::max(largest, std::min(largest + kHeadroom, kE8M0NaN - 1));
    rises_ = (column == 0 ? 0 : rises_) | (ceilings_[column] - old) << 8 * column;
    const float unit = power_of(kTopBits + static_cast<int32_t>(code - ceilings_[column]));
    tables_[column] = {isa::round_to_e4m3(0, 0.5F * unit, unit, 1.5F * unit),
                       isa::round_to_e4m3(2 * unit, 3 * unit, 4 * unit, 6 * unit)};
  }

  // Sets each register to four_of(its run's bytes, their table, which half of the run).
  template <class FourOf>
  RAGGEDMM_DEVICE void for_each_run(const uint8_t* strip, OwnLines lines, int chunk, Fragments& fragments,
                                    const FourOf& four_of) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int run = i / 2;
      const int column = i % 2;
      const Table table{isa::shuffle_in_quad(tables_[column].low, run),
                        isa::shuffle_in_quad(tables_[column].high, run)};
      const auto* bytes =
          reinterpret_cast<const uint8_t*>(&stored_run<Config>(strip, lines, 4 * chunk + run, column));
#pragma unroll
      for (int half = 0; half < 2; ++half)
        fragments.of_step[run][2 * half + column] = four_of(bytes, table, half);
    }
  }

  uint32_t ceilings_[2] = {};
  uint32_t rises_ = 0;  // a byte for either column
  Table tables_[2] = {};
};

}  // namespace raggedmm::sm90
