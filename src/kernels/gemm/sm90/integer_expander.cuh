// The expander of INT4 weights. It has the calls of those in expanders.cuh.
#pragma once

#include <cstdint>

#include "kernels/device/integers.cuh"
#include "kernels/gemm/sm90/expanders.cuh"
#include "kernels/gemm/sm90/staged_columns.cuh"

namespace raggedmm::sm90 {

// The narrowest that holds. All give the same bits.
template <DType kDType>
RAGGEDMM_DEVICE ScaleKind kind_of(const Scales& scales) {
  if (scales.dtype != kDType || !scales.is_prepared) return ScaleKind::kAny;
  return kDType == DType::kBFloat16 && !scales.has_zero_points() ? ScaleKind::kSimple : ScaleKind::kNative;
}

template <class Config, ScaleKind kKind, class Source = StripScales<Config, kKind>>
class IntegerExpander {
  static constexpr bool kIsSimple = kKind == ScaleKind::kSimple;
  static constexpr bool kIsNative = kKind != ScaleKind::kAny;
  using Integers = device::Integers<Config::kDType>;

 public:
  using Scales = Source;
  static constexpr int kLinesInStage = 1;
  static constexpr bool kScalesSums = false;
  static constexpr int kMissingBits = Integers::kMissingBits;
  static constexpr bool kMayBeLarge = false;
  static constexpr bool kIsLight = kIsNative;

  RAGGEDMM_DEVICE IntegerExpander(const uint8_t* strip, Scales& scales, OwnLines lines = {})
      : strip_(strip), lines_(lines), kind_(scales.kind()) {
    if constexpr (kIsNative) {
      load_words(0);
      load_words(1);
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const auto [own, zero_points] = scales.take(strip, chunk);
      scales_[chunk] = Integers::scales_of(kIsNative ? Config::kDType : kind_.dtype, own[0], own[1]);
      if constexpr (!kIsSimple) offsets_[chunk] = Integers::offsets_of(zero_points[0], zero_points[1]);
    }
  }

  RAGGEDMM_DEVICE void expand(int panel, Fragments& fragments) {
    const auto of_runs = [&](uint32_t word) {
      return Runs{isa::shuffle_in_quad(word, panel % 2 * 2), isa::shuffle_in_quad(word, panel % 2 * 2 + 1)};
    };
    const Runs scales = of_runs(scales_[panel / 2].first);
    if constexpr (kIsSimple) {
      // Eight times a scale is exact, so one multiply-add is enough.
      constexpr uint32_t kLessMiddle = device::kSigns | device::pair_of_powers(3 - kMissingBits);
      set_pairs(fragments, panel, [&](const Place& place, uint32_t /*old*/) {
        const auto times = [&](uint32_t factor) {
          return place.own(Integers::scaled(scales.of[place.run], factor));
        };
        return isa::multiply_add_pairs<Config::kDType>(Integers::codes_at(place.nibble, place.word),
                                                       times(Integers::unit_of(place.nibble)),
                                                       times(kLessMiddle));
      });
      load_words(panel + 2);
    } else {
      if constexpr (!kIsNative) load_words(panel);  // it has no registers to load ahead
      const Runs offsets = of_runs(offsets_[panel / 2]);
      set_pairs(fragments, panel, [&](const Place& place, uint32_t /*old*/) {
        return Integers::centred(place.nibble, place.word,
                                 place.own(Integers::offsets_for(place.nibble, offsets.of[place.run])));
      });
      if constexpr (kIsNative) load_words(panel + 2);
      if (kIsNative || kind_.dtype == Config::kDType) {
        set_pairs(fragments, panel, [&](const Place& place, uint32_t pair) {
          return Integers::scaled(pair, place.own(scales.of[place.run]));
        });
      } else {
        const Runs rests = of_runs(scales_[panel / 2].rest);
        set_pairs(fragments, panel, [&](const Place& place, uint32_t pair) {
          return Integers::scaled(pair, place.own(scales.of[place.run]), place.own(rests.of[place.run]));
        });
      }
    }
  }

 private:
  static constexpr int kLineBytes = Config::kStripLineBytes;
  static constexpr int kChunks = Config::kStageDepth / kFp8Block;

  // For a panel's two runs, a word with a half for either column.
  struct Runs {
    uint32_t of[2];
  };

  struct Place {
    int run, column, nibble;
    uint32_t word;

    [[nodiscard]] RAGGEDMM_DEVICE uint32_t own(uint32_t of_columns) const {
      return isa::half_twice(of_columns, column);
    }
  };

  template <class Value>
  RAGGEDMM_DEVICE void set_pairs(Fragments& fragments, int panel, const Value& value) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int step = i / 4;
      uint32_t& pair = fragments.of_step[step][i % 4];
      pair =
          value({step / 2, i % 2, i / 2 % 2, words_[panel % 2][step / 2 * 2 + i % 2] >> step % 2 * 8}, pair);
    }
  }

  RAGGEDMM_DEVICE void load_words(int panel) {
    if (panel >= Config::kLeftPanels) return;
    if (kIsNative || kind_.is_prepared) {
      load_prepared<kLineBytes>(words_[panel % 2], strip_, lines_, panel);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words_[panel % 2][i] = device::prepared_word_of(
            stored_run<Config>(strip_, lines_, 2 * panel + i / 2, i % 2).words, isa::lane_index() % 4);
      }
    }
  }

  const uint8_t* strip_;
  OwnLines lines_;
  const raggedmm::Scales& kind_;
  uint32_t words_[2][4] = {};  // for two panels
  Integers::Scales scales_[kChunks] = {};
  uint32_t offsets_[kChunks] = {};
};

}  // namespace raggedmm::sm90
