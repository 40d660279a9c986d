// What turns a strip's codes into the registers of an MMA's A. A thread has two of the strip's columns,
// and of each 16 elements of the reduction, those at 2t, 2t + 1, 2t + 8 and 2t + 9, where t is its
// lane modulo 4.
//
// An expander is made for each stage, and expands what belongs to one panel of `left` at a time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/expand.cuh"
#include "kernels/gemm/pipeline/epilogue.cuh"
#include "kernels/gemm/sm90/column_scales.cuh"
#include "kernels/isa/math.cuh"
#include "kernels/isa/narrow_floats.cuh"

namespace raggedmm::sm90 {

// For each of a panel's four MMAs: the first two elements of either column, and then the other two.
struct Fragments {
  uint32_t of_step[4][4];

  // A factor serves kSteps steps. pair_of(column, i) has the column's factors 2i and 2i + 1.
  template <int kSteps, class PairOf>
  RAGGEDMM_DEVICE void multiply(const PairOf& pair_of) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int factor = i / 4 / kSteps;
      const uint32_t factors = pair_of(i % 2, factor / 2);
      uint32_t& pair = of_step[i / 4][i % 4];
      pair = factor % 2 == 0 ? isa::multiply_pair<0>(pair, factors) : isa::multiply_pair<1>(pair, factors);
    }
  }

  // By two of each column's four E8M0 scales.
  RAGGEDMM_DEVICE void multiply_by_e8m0(const uint32_t (&scales)[2], int half) {
    multiply<2>([&](int column, int /*pair*/) {
      const auto factor = [&](int i) {
        return device::expand_e8m0(isa::byte_of(scales[column], 2 * half + i));
      };
      return isa::low_halves(factor(0), factor(1));
    });
  }
};

// Among a strip's lines: that of the thread's first column, and the one whose address it gives to ldmatrix.
struct OwnLines {
  uint32_t first_column = column_of_sum(0);
  uint32_t for_matrices = thread_in_warpgroup() / isa::kWarpSize * 16 + thread_in_warpgroup() % 16;
};

struct alignas(kPreparedRunBytes) Run {
  uint32_t words[4];
};

// Of one of the thread's two columns.
template <class Config>
RAGGEDMM_DEVICE const Run& stored_run(const uint8_t* strip, OwnLines lines, int run, int column) {
  constexpr int kLineBytes = Config::kStripLineBytes;
  return *reinterpret_cast<const Run*>(strip +
                                       swizzled<kLineBytes>(lines.first_column, run * kPreparedRunBytes) +
                                       column * Config::kLinesToSecondColumn * kLineBytes);
}

// The thread's words of a panel: the first run of either column, and then the second.
template <int kLineBytes>
RAGGEDMM_DEVICE void load_prepared(uint32_t (&words)[4], const uint8_t* strip, OwnLines lines, int panel) {
  const uint32_t lane = isa::lane_index();
  const uint32_t own = swizzled<kLineBytes>(lines.for_matrices, lane / 16 * kPreparedRunBytes);
  isa::load_matrices(words, isa::shared_address(strip) + (own ^ panel * 2 * kPreparedRunBytes));
}

// An E4M3 scale times 2^126 would overflow, so NVFP4's sums come out this much too small.
constexpr int missing_bits_of(Format format) { return has_e4m3_scales(format) ? 7 : 0; }

// What expanded 4-bit codes are multiplied by: for the two E4M3 scales in one half of a word, and for an E8M0
// scale of at most 1 in either half.
RAGGEDMM_DEVICE uint32_t factors_of_e4m3(uint32_t codes, int half) {
  return isa::multiply_pair<0>(isa::widen_e4m3_pair(codes, half),
                               device::pair_of_powers(126 - missing_bits_of(Format::kNvFp4)));
}
RAGGEDMM_DEVICE uint32_t factors_of_e8m0(uint32_t halves) {
  return (halves << 7) + device::pair_of_powers(126 - 127);
}

// MXFP4 and NVFP4.
template <class Config, Format kFormat, bool kIsPrepared, class Source = ColumnScales<Config, !kIsPrepared>>
class NibbleExpander {
 public:
  using Scales = Source;
  static constexpr int kLinesInStage = lines_in_stage<Config>(kFormat);
  static constexpr bool kScalesSums = false;
  static constexpr bool kHasE4M3Scales = has_e4m3_scales(kFormat);
  static constexpr int kMissingBits = missing_bits_of(kFormat);
  static constexpr bool kMayBeLarge = !kHasE4M3Scales;
  static constexpr bool kIsLight = kIsPrepared;  // in instructions and in registers

  RAGGEDMM_DEVICE NibbleExpander(const uint8_t* strip, Scales& scales, OwnLines lines = {})
      : strip_(strip), source_(scales), lines_(lines) {
    load_words(0);
    load_words(1);
    scales.next(scales_);
    if constexpr (!kHasE4M3Scales) {
      uint32_t all = 0;
#pragma unroll
      for (const auto& words : scales_) all |= words[0] | words[1];
      are_large_ = isa::ballot((all & 0x8080'8080) != 0) != 0;
    }
  }

  // Whether any of the warp's scales in this stage is over 1.
  [[nodiscard]] RAGGEDMM_DEVICE bool are_large() const { return are_large_; }
  // Small ones may be taken for large: the result is the same.
  RAGGEDMM_DEVICE void take_for_large(bool are_large) { are_large_ = are_large; }

  RAGGEDMM_DEVICE void expand(int panel, Fragments& fragments) {
    if (kLinesInStage > kHeldLines && panel == kHeldLines) source_.next(scales_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int run = i / 2;
      const int column = i % 2;
      const Run stored = kIsPrepared ? Run{} : stored_run<Config>(strip_, lines_, 2 * panel + run, column);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        fragments.of_step[2 * run + pair / 2][pair % 2 * 2 + column] =
            kIsPrepared ? device::expand_prepared(words_[panel % 2][i], pair)
                        : device::expand_stored(isa::byte_of(stored.words[pair], isa::lane_index() % 4));
      }
    }
    load_words(panel + 2);
    scale(panel, fragments);
  }

 private:
  static constexpr int kLineBytes = Config::kStripLineBytes;
  static constexpr int kHeldLines = std::min(kLinesInStage, 2);  // more would spill

  RAGGEDMM_DEVICE void load_words(int panel) {
    if (kIsPrepared && panel < Config::kLeftPanels)
      load_prepared<kLineBytes>(words_[panel % 2], strip_, lines_, panel);
  }

  RAGGEDMM_DEVICE void scale(int panel, Fragments& fragments) const {
    if constexpr (kHasE4M3Scales) {
      fragments.multiply<1>(
          [&](int column, int pair) { return factors_of_e4m3(scales_[panel % kHeldLines][column], pair); });
    } else {
      // Scales up to 1 take 2^126 into their exponent. Larger ones, which weights seldom have, need two
      // steps. Warps may differ in that, so no MMA may lie within the branch.
      fragments.multiply<2>([&](int column, int /*pair*/) {
        const uint32_t codes = are_large_ ? 0x7F7F'7F7F : scales_[panel / 2][column];
        return factors_of_e8m0(isa::bytes_as_halves(codes, panel % 2));
      });
      if (are_large_) fragments.multiply_by_e8m0(scales_[panel / 2], panel % 2);
    }
  }

  const uint8_t* strip_;
  Scales& source_;
  OwnLines lines_;
  uint32_t words_[2][4] = {};  // for two panels
  uint32_t scales_[kHeldLines][2] = {};
  bool are_large_ = false;
};

// MXFP8, or any format with FP32 scales.
template <class Config, bool kIsMx, class Source = ColumnScales<Config, kIsMx>>
class ByteExpander {
 public:
  using Scales = Source;
  static constexpr int kLinesInStage = 1;
  static constexpr bool kScalesSums = !kIsMx;
  static constexpr int kMissingBits = 0;
  static constexpr bool kMayBeLarge = false;
  static constexpr bool kIsLight = false;

  RAGGEDMM_DEVICE ByteExpander(const uint8_t* strip, Scales& scales, OwnLines lines = {})
      : strip_(strip), line_(lines.first_column) {
    scales.next(scales_);
  }

  RAGGEDMM_DEVICE void expand(int panel, Fragments& fragments) const {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint32_t own = swizzled(line_, (4 * panel + step) * 16) + isa::lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int further = i % 2 * Config::kLinesToSecondColumn * kSwizzleBytes + i / 2 * 8;
        fragments.of_step[step][i] =
            isa::widen_e4m3_pair(*reinterpret_cast<const uint16_t*>(strip_ + own + further), 0);
      }
    }
    if constexpr (kIsMx) fragments.multiply_by_e8m0(scales_[0], panel);
  }

  [[nodiscard]] RAGGEDMM_DEVICE float scale_of_sum(int index) const {
    return float_of(scales_[0][index / 2 % 2]);
  }

 private:
  const uint8_t* strip_;
  uint32_t line_;
  uint32_t scales_[1][2] = {};
};

}  // namespace raggedmm::sm90
