// What turns a strip's codes into the registers of an MMA's A. A thread has two of the strip's columns, 8
// apart, and of each 16 elements of the reduction, those at 2t, 2t + 1, 2t + 8 and 2t + 9, where t is its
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

// An E4M3 scale times 2^126 would overflow, so NVFP4's sums come out this much too small.
constexpr int missing_bits_of(Format format) { return has_e4m3_scales(format) ? 7 : 0; }

// MXFP4 and NVFP4.
template <class Config, Format kFormat, bool kIsPrepared>
class NibbleExpander {
 public:
  using Scales = ColumnScales<Config, !kIsPrepared>;
  static constexpr int kLinesInStage = lines_in_stage<Config>(kFormat);
  static constexpr bool kScalesSums = false;
  static constexpr bool kHasE4M3Scales = has_e4m3_scales(kFormat);
  static constexpr int kMissingBits = missing_bits_of(kFormat);

  RAGGEDMM_DEVICE NibbleExpander(const uint8_t* strip, Scales& scales) : strip_(strip), source_(scales) {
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

  RAGGEDMM_DEVICE void expand(int panel, Fragments& fragments) {
    if (kLinesInStage > kHeldLines && panel == kHeldLines) source_.next(scales_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int run = i / 2;
      const int column = i % 2;
      struct alignas(kPreparedRunBytes) Run {
        uint32_t words[4];
      } stored{};
      if constexpr (!kIsPrepared)
        stored = *reinterpret_cast<const Run*>(
            strip_ + swizzled<kLineBytes>(column_of_sum(0), (2 * panel + run) * kPreparedRunBytes) +
            column * 8 * kLineBytes);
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
    if (!kIsPrepared || panel >= Config::kLeftPanels) return;
    const uint32_t lane = isa::lane_index();
    const uint32_t own = swizzled<kLineBytes>(thread_in_warpgroup() / isa::kWarpSize * 16 + lane % 16,
                                              lane / 16 * kPreparedRunBytes);
    isa::load_matrices(words_[panel % 2],
                       isa::shared_address(strip_) + (own ^ panel * 2 * kPreparedRunBytes));
  }

  RAGGEDMM_DEVICE void scale(int panel, Fragments& fragments) const {
    if constexpr (kHasE4M3Scales) {
      fragments.multiply<1>([&](int column, int pair) {
        return isa::multiply_pair<0>(isa::widen_e4m3_pair(scales_[panel % kHeldLines][column], pair),
                                     device::pair_of_powers(126 - kMissingBits));
      });
    } else {
      // Scales up to 1 take 2^126 into their exponent. Larger ones, which weights seldom have, need two
      // steps. Warps may differ in that, so no MMA may lie within the branch.
      fragments.multiply<2>([&](int column, int /*pair*/) {
        const uint32_t codes = are_large_ ? 0x7F7F'7F7F : scales_[panel / 2][column];
        return (isa::bytes_as_halves(codes, panel % 2) << 7) + device::pair_of_powers(126 - 127);
      });
      if (are_large_) fragments.multiply_by_e8m0(scales_[panel / 2], panel % 2);
    }
  }

  const uint8_t* strip_;
  Scales& source_;
  // For two panels: the first run of either column, and then the second.
  uint32_t words_[2][4] = {};
  uint32_t scales_[kHeldLines][2] = {};
  bool are_large_ = false;
};

// MXFP8, or any format with FP32 scales.
template <class Config, bool kIsMx>
class ByteExpander {
 public:
  using Scales = ColumnScales<Config, kIsMx>;
  static constexpr int kLinesInStage = 1;
  static constexpr bool kScalesSums = !kIsMx;
  static constexpr int kMissingBits = 0;

  RAGGEDMM_DEVICE ByteExpander(const uint8_t* strip, Scales& scales) : strip_(strip) { scales.next(scales_); }

  RAGGEDMM_DEVICE void expand(int panel, Fragments& fragments) const {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint32_t own = swizzled(column_of_sum(0), (4 * panel + step) * 16) + isa::lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int further = i % 2 * 8 * kSwizzleBytes + i / 2 * 8;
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
  uint32_t scales_[1][2] = {};
};

}  // namespace raggedmm::sm90
