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

// A thread's share of 128 elements, as it is stored.
struct Fp8Codes {
  uint32_t fours[4][4];  // in the order of Fragments, each in the low half
  uint32_t scales[1][2];

  // All but the scales. `chunk` counts the 128 elements in a line of the strip.
  template <class Config>
  RAGGEDMM_DEVICE void load(const uint8_t* strip, OwnLines lines, int chunk, bool is_prepared) {
    const auto set_fours = [&](const auto& four_of) {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        fours[i / 4][i % 4] = four_of(stored_run<Config>(strip, lines, 4 * chunk + i / 4, i % 2), i / 2 % 2);
    };
    const uint32_t t = isa::lane_index() % 4;
    if (!is_prepared) [[likely]]
      return set_fours(
          [&](const Run& run, int half) { return reinterpret_cast<const uint16_t*>(&run)[4 * half + t]; });
    set_fours([&](const Run& run, int half) {
      const auto nibbles_of = [&](uint32_t word) {
        const uint32_t pair =
            t < 2 ? device::expand_prepared(word, 2 * half) : device::expand_prepared(word, 2 * half + 1);
        return (pair >> 6 & 0x0007'0007) | (pair >> 12 & 0x0008'0008);
      };
      const uint32_t first = t % 2 * 2;
      const uint32_t spread = nibbles_of(run.words[first]) | nibbles_of(run.words[first + 1]) << 8;
      return spread | spread >> 12;
    });
  }
};

class Fp8Expander {
 public:
  // rescale(column, factor) must multiply that column's sums of all earlier elements.
  template <class Rescale>
  RAGGEDMM_DEVICE void expand(const Fp8Codes& codes, Fragments& fragments, const Rescale& rescale) {
    if (!are_usual(codes)) {
      raise_ceilings(codes, rescale);
      if (!are_usual(codes)) {
        expand_any(codes, fragments);
        return;
      }
    }
    expand_usual(codes, fragments);
  }

  // Whether all of the warp's magnitudes are normal in E4M3. A scale above its ceiling wraps to a larger
  // drop.
  [[nodiscard]] RAGGEDMM_DEVICE bool are_usual(const Fp8Codes& codes) const {
    uint32_t all = 0;
#pragma unroll
    for (int column = 0; column < 2; ++column)
      all |= drops_of(codes, column) | (drops_of(codes, column) + (127 - kMaxNormalDrop) * kEachByte);
    return isa::ballot((all & kSigns) != 0) == 0;
  }

  RAGGEDMM_DEVICE void expand_usual(const Fp8Codes& codes, Fragments& fragments) const {
    look_up(codes, fragments, [&](int column, int run) {
      const uint32_t drop = isa::byte_of(drops_of(codes, column), run);
      return Table{(0x6C68'6000 | kSigns) - drop * 0x0808'0800, (0x7C78'7470 | kSigns) - drop * 0x0808'0808};
    });
  }

  // For a sum of that column.
  [[nodiscard]] RAGGEDMM_DEVICE float finish(int column, float sum) const {
    return sum * power_of(-kTopBits) * from_e8m0(ceilings_[column] & 0xFF);
  }

 private:
  static constexpr int kTopBits = 6;   // at the ceiling, a code of 6 becomes 384
  static constexpr int kHeadroom = 2;  // so that a ceiling seldom rises again
  static constexpr uint32_t kMaxNormalDrop = 11;
  static constexpr uint32_t kEachByte = 0x0101'0101;
  static constexpr uint32_t kSigns = 0x80 * kEachByte;

  // Of the negative values.
  struct Table {
    uint32_t low, high;
  };

  static RAGGEDMM_DEVICE float power_of(int32_t exponent) {
    return float_of(std::max(127 + exponent, 0) << 23);
  }

  [[nodiscard]] RAGGEDMM_DEVICE uint32_t drops_of(const Fp8Codes& codes, int column) const {
    return ceilings_[column] - codes.scales[0][column];
  }

  RAGGEDMM_DEVICE void expand_any(const Fp8Codes& codes, Fragments& fragments) const {
    look_up(codes, fragments, [&](int column, int run) {
      const float unit =
          power_of(kTopBits - static_cast<int32_t>(isa::byte_of(drops_of(codes, column), run)));
      return Table{isa::round_to_e4m3(0, 0.5F * unit, unit, 1.5F * unit) | kSigns,
                   isa::round_to_e4m3(2 * unit, 3 * unit, 4 * unit, 6 * unit) | kSigns};
    });
  }

  template <class Rescale>
  RAGGEDMM_DEVICE void raise_ceilings(const Fp8Codes& codes, const Rescale& rescale) {
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      uint32_t largest = 0;
#pragma unroll
      for (int run = 0; run < 4; ++run)
        largest = std::max(largest, isa::byte_of(codes.scales[0][column], run));
      const uint32_t old = ceilings_[column] & 0xFF;
      const uint32_t own =
          largest > old ? std::max(largest, std::min(largest + kHeadroom, kE8M0NaN - 1)) : old;
      ceilings_[column] = own * kEachByte;
      rescale(column, power_of(-static_cast<int32_t>(own - old)));
    }
  }

  template <class TableOf>
  static RAGGEDMM_DEVICE void look_up(const Fp8Codes& codes, Fragments& fragments, const TableOf& table_of) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const Table table = table_of(i % 2, i / 4);
      const uint32_t four = codes.fours[i / 4][i % 4];
      const uint32_t positives = isa::permute_bytes_or_signs(kSigns / 2, kSigns / 2, four);
      fragments.of_step[i / 4][i % 4] =
          isa::permute_bytes(table.low, table.high, four & 0x7777) - 2 * positives;
    }
  }

  uint32_t ceilings_[2] = {kMaxNormalDrop * kEachByte, kMaxNormalDrop * kEachByte};  // in each byte
};

}  // namespace raggedmm::sm90
