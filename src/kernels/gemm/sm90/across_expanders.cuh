// The expanders of an input gradient. A stage has a line of codes for each k, with 16 columns for each warp.
// So each pair in a register comes from two lines, with a scale from each.
//
// They read shared memory before their first MMA where they can: a load that follows one waits for it to
// start.
#pragma once

#include <cstdint>

#include "kernels/gemm/sm90/across_scales.cuh"
#include "kernels/gemm/sm90/expanders.cuh"

namespace raggedmm::sm90 {

// Sets each of a panel's pairs to value(its run in the stage, its column, what it was).
template <class Value>
RAGGEDMM_DEVICE void set_pairs(Fragments& fragments, int panel, const Value& value) {
#pragma unroll
  for (int i = 0; i < 2 * kRunsInPanel; ++i) {
    uint32_t& pair = fragments.of_step[i / 4][i % 4];
    pair = value(panel * kRunsInPanel + i / 2, i % 2, pair);
  }
}

// One 16-byte piece of every line. Lane 4j + t gets bytes 2j and 2j + 1 of its two lines in each run.
template <class Config>
RAGGEDMM_DEVICE void load_transposed(const uint8_t* stage, uint32_t piece,
                                     uint32_t (&words)[kRunsInStage / 4][4]) {
  static_assert(Config::kStageDepth == kRunsInStage * kRunLines);
  const isa::SharedAddress own =
      isa::shared_address(stage) + swizzled<Config::kStripLineBytes>(isa::lane_index(), piece * 16);
#pragma unroll
  for (int i = 0; i < kRunsInStage / 4; ++i)
    isa::load_matrices<true>(words[i], own + i * isa::kWarpSize * Config::kStripLineBytes);
}

RAGGEDMM_DEVICE uint32_t word_of_lane(uint32_t word, uint32_t lane) {
  return static_cast<uint32_t>(isa::shuffle(static_cast<int>(word), static_cast<int>(lane)));
}

// MXFP4 and NVFP4. Two warps share a piece.
template <class Config, Format kFormat, bool kIsPrepared>
class AcrossNibbleExpander {
 public:
  using Scales = AcrossScales<Config>;
  static constexpr int kLinesInStage = 1;
  static constexpr bool kScalesSums = false;
  static constexpr int kMissingBits = missing_bits_of(kFormat);

  RAGGEDMM_DEVICE AcrossNibbleExpander(const uint8_t* stage, const Scales& scales)
      : is_odd_warp_(scales.warp() % 2) {
    uint32_t words[kRunsInStage / 4][4];
    load_transposed<Config>(stage, scales.warp() / 2, words);
    const StagedScales& staged = StagedScales::in<Config>(stage);
    const uint32_t lane = isa::lane_index();
#pragma unroll
    for (int i = 0; i < kRunsInStage / 4; ++i)
      factors_[i] = staged.factors[scales.warp() * 16 >> byte_block_bits(kFormat)][i][lane % 4];
    are_large_ = !has_e4m3_scales(kFormat) && staged.are_large != 0;
#pragma unroll
    for (int run = 0; run < kRunsInStage; ++run) {
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        // Half j of a prepared piece has columns j, j + 8, j + 16 and j + 24, so a transposed word is again a
        // prepared one. That of a stored piece has columns 4j to 4j + 3.
        const uint32_t word = words[run / 4][run % 4];
        words_[run][column] =
            kIsPrepared ? word
                        : word_of_lane(word, 16 * is_odd_warp_ + 8 * column + lane / 16 * 4 + lane % 4);
      }
    }
  }

  RAGGEDMM_DEVICE void expand(int panel, Fragments& fragments) const {
    set_pairs(fragments, panel, [&](int run, int column, uint32_t /*old*/) {
      const uint32_t word = words_[run][column];
      return kIsPrepared ? device::expand_prepared_half(word, is_odd_warp_, column)
                         : device::expand_nibbles_at(word, isa::lane_index() / 4 % 4);
    });
    if (are_large_) {
      set_pairs(fragments, panel, [](int /*run*/, int /*column*/, uint32_t pair) {
        return isa::multiply_pairs(pair, device::pair_of_powers(126));
      });
    }
    set_pairs(fragments, panel, [&](int run, int /*column*/, uint32_t pair) {
      return isa::multiply_pairs(pair, factors_[run / 4].of[run % 4]);
    });
  }

 private:
  uint32_t is_odd_warp_;
  uint32_t words_[kRunsInStage][2];
  StagedScales::Words factors_[kRunsInStage / 4];
  bool are_large_ = false;
};

// Any 8-bit format. A scale that changes along the sum cannot be applied to it, so each value is rounded to
// BF16.
template <class Config, bool kHasOneScaleInStage>
class AcrossByteExpander {
 public:
  using Scales = AcrossScales<Config>;
  static constexpr int kLinesInStage = 1;
  static constexpr bool kScalesSums = false;
  static constexpr int kMissingBits = 0;

  RAGGEDMM_DEVICE AcrossByteExpander(const uint8_t* stage, const Scales& scales)
      : stage_(stage), source_(scales) {
    uint32_t words[kRunsInStage / 4][4];
    load_transposed<Config>(stage, scales.warp(), words);
    if constexpr (kHasOneScaleInStage) only_scale_ = StagedScales::in<Config>(stage).stored[0][0].of[0];
#pragma unroll
    for (int run = 0; run < kRunsInStage; run += 2)
      take_own_columns(words[run / 4][run % 4], words[run / 4][run % 4 + 1], words_[run / 2]);
  }

  RAGGEDMM_DEVICE void expand(int panel, Fragments& fragments) const {
    StagedScales::Words scales[kRunsInPanel / 2];
#pragma unroll
    for (int i = 0; i < kRunsInPanel / 2; ++i) {
      scales[i] =
          kHasOneScaleInStage
              ? StagedScales::Words{only_scale_, only_scale_, only_scale_, only_scale_}
              : StagedScales::in<Config>(stage_).stored[panel * kRunsInPanel / 2 + i][isa::lane_index() % 4];
    }
    if (!kHasOneScaleInStage && has_byte_scales(source_.kind().format)) {
#pragma unroll
      for (int i = 0; i < 2 * kRunsInPanel; ++i) {
        uint32_t& word = scales[i / 4].of[i % 4];
        word = bits_of(from_e8m0(isa::byte_of(word, source_.warp() / 2)));
      }
    }
    set_pairs(fragments, panel, [&](int run, int column, uint32_t /*old*/) {
      const auto [low, high] = isa::e4m3_values(words_[run / 2][column], run % 2);
      const auto scale = [&](int line) {
        return float_of(scales[run % kRunsInPanel / 2].of[run % 2 * 2 + line]);
      };
      return isa::round_pair<DType::kBFloat16>(low * scale(0), high * scale(1));
    });
  }

 private:
  // Lane 4j + t was given columns 2j and 2j + 1, and needs j and j + 8. The lower half of the warp offers its
  // even columns first and the upper half its odd ones, so that two shuffles serve all.
  static RAGGEDMM_DEVICE void take_own_columns(uint32_t first_run, uint32_t second_run,
                                               uint32_t (&columns)[2]) {
    constexpr uint32_t kEven = 0x6420;
    constexpr uint32_t kOdd = 0x7531;
    const uint32_t lane = isa::lane_index();
    const bool is_odd = lane / 4 % 2 == 1;
    const uint32_t source = (is_odd ? 16 : 0) + lane / 8 * 4 + lane % 4;
    const uint32_t first =
        word_of_lane(isa::permute_bytes(first_run, second_run, lane < 16 ? kEven : kOdd), source);
    const uint32_t second =
        word_of_lane(isa::permute_bytes(first_run, second_run, lane < 16 ? kOdd : kEven), source ^ 16);
    columns[0] = is_odd ? second : first;
    columns[1] = is_odd ? first : second;
  }

  const uint8_t* stage_;
  const Scales& source_;
  uint32_t words_[kRunsInStage / 2][2];  // either column's codes in the thread's four lines of two runs
  uint32_t only_scale_ = 0;
};

}  // namespace raggedmm::sm90
