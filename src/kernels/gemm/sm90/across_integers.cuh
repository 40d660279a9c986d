// INT4 weights in an input gradient. As in across_scales.cuh, the scale loader converts each stage's scales.
#pragma once

#include <cstdint>

#include "kernels/device/integers.cuh"
#include "kernels/gemm/sm90/across_expanders.cuh"

namespace raggedmm::sm90 {

// Each is [block of the 128 columns][run / 4][t].of[run % 4].
struct StagedIntegers {
  using Pairs = StagedScales::Words[4][kRunsInStage / 4][4];
  Pairs scales, rests, offsets;

  template <class Config>
  static RAGGEDMM_DEVICE StagedIntegers& in(const uint8_t* stage) {
    static_assert(sizeof(StagedIntegers) <= Config::kStagedScaleBytes);
    return reinterpret_cast<StagedIntegers&>(StagedScales::in<Config>(stage));
  }
};

// A warp, whose lanes have the lines of AcrossScaleLoader's.
template <class Config>
class AcrossIntegerLoader {
 public:
  RAGGEDMM_DEVICE AcrossIntegerLoader(const Params& params, Config::Shared& shared)
      : params_(params), scales_(params.scales.right), pool_(shared.pool), ring_(shared.ring, 1) {}

  // A stage's first block is loaded ahead, and brings the others into L1.
  RAGGEDMM_DEVICE void load(const Tile& tile) {
    if (tile.depth == 0) return;
#pragma unroll 1
    for (int32_t k = 0; k < tile.depth; k += Config::kStageDepth) {
      Lines lines = read(tile, k, 0);
      isa::sync_warp();
      const auto stage = ring_.acquire(Config::stage_bytes(tile.rows));
#pragma unroll 1
      for (int block = 0; block <= (kFp8Block - 1) >> scales_.block_bits; ++block) {
        if (block > 0) lines = read(tile, k, block);
        write(lines, block, StagedIntegers::in<Config>(pool_ + stage.offset));
      }
      isa::arrive(stage.full);
    }
    pass_low_rank_stages<Config>(params_, tile, ring_);
  }

 private:
  using Integers = device::Integers<Config::kDType>;

  struct Lines {
    uint32_t scales[4], zero_points[4];
  };

  // What lies past the reduction's end, or a row's, is zero.
  [[nodiscard]] RAGGEDMM_DEVICE Lines read(const Tile& tile, int32_t k, int block) const {
    const int32_t column = Config::strip_column(params_.problem, tile, 0) + (block << scales_.block_bits);
    const int32_t first = k + first_line_of_lane();
    const auto load = [&]<class Element>(const Matrix& all, uint32_t (&to)[4], Element by_default) {
      const Matrix own = all.of(tile.group);
      const Element* from =
          static_cast<const Element*>(own.data) + own.offset(tile.group, first, column >> scales_.block_bits);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int line = i / 2 * kRunLines + i % 2;
        const bool exists = own.data != nullptr && column < tile.columns && first + line < tile.depth;
        to[i] = exists ? isa::load_constant(from + line * own.row_stride) : by_default;
      }
    };
    Lines lines;
    scales_.dtype == DType::kFloat32 ? load(scales_.blocks, lines.scales, uint32_t{0})
                                     : load(scales_.blocks, lines.scales, uint16_t{0});
    load(scales_.zero_points, lines.zero_points, uint8_t{kMiddleCode});
    return lines;
  }

  RAGGEDMM_DEVICE void write(const Lines& lines, int block, StagedIntegers& to) const {
    const int lane = isa::lane_index();
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const auto own = [&](StagedIntegers::Pairs& pairs) -> uint32_t& {
        return pairs[block][lane / 8][lane % 4].of[lane / 4 % 2 * 2 + run];
      };
      const auto scales =
          Integers::scales_of(scales_.dtype, lines.scales[2 * run], lines.scales[2 * run + 1]);
      own(to.scales) = scales.first;
      own(to.rests) = scales.rest;
      own(to.offsets) = Integers::offsets_of(lines.zero_points[2 * run], lines.zero_points[2 * run + 1]);
    }
  }

  const Params& params_;
  const Scales& scales_;
  const uint8_t* pool_;
  Config::Ring::Producer ring_;
};

// Two warps share a piece, as in AcrossNibbleExpander.
template <class Config>
class AcrossIntegerExpander {
  using Integers = device::Integers<Config::kDType>;

 public:
  using Scales = AcrossScales<Config>;
  static constexpr int kLinesInStage = 1;
  static constexpr bool kScalesSums = false;
  static constexpr int kMissingBits = Integers::kMissingBits;

  RAGGEDMM_DEVICE AcrossIntegerExpander(const uint8_t* stage, const Scales& scales)
      : staged_(StagedIntegers::in<Config>(stage)), source_(scales) {
    load_transposed<Config>(stage, scales.warp() / 2, words_);
    const uint32_t lane = isa::lane_index();
    const uint32_t is_odd_warp = scales.warp() % 2;
    const auto change_words = [&](const auto& changed) {
#pragma unroll
      for (int run = 0; run < kRunsInStage; ++run)
        words_[run / 4][run % 4] = changed(words_[run / 4][run % 4]);
    };
    if (scales.kind().is_prepared) {
      change_words([&](uint32_t word) { return word >> 8 * is_odd_warp; });
      return;
    }
    change_words([&](uint32_t word) {
      const auto of_column = [&](int column) {
        const uint32_t stored = word_of_lane(word, 16 * is_odd_warp + 8 * column + lane / 16 * 4 + lane % 4);
        return stored >> lane / 4 % 4 * 4 & 0x000F'000F;
      };
      return of_column(0) | of_column(1) << 4;
    });
  }

  RAGGEDMM_DEVICE void expand(int panel, Fragments& fragments) const {
    const Runs offsets = own_in(staged_.offsets, panel);
    const Runs scales = own_in(staged_.scales, panel);
    set_pairs(fragments, panel, [&](int run, int column, uint32_t /*old*/) {
      return Integers::centred(column, words_[run / 4][run % 4], Integers::offsets_for(column, offsets[run]));
    });
    if (source_.kind().dtype == Config::kDType) {
      return set_pairs(fragments, panel, [&](int run, int /*column*/, uint32_t pair) {
        return Integers::scaled(pair, scales[run]);
      });
    }
    const Runs rests = own_in(staged_.rests, panel);
    set_pairs(fragments, panel, [&](int run, int /*column*/, uint32_t pair) {
      return Integers::scaled(pair, scales[run], rests[run]);
    });
  }

 private:
  // A panel's.
  struct Runs {
    StagedScales::Words words[2];

    RAGGEDMM_DEVICE uint32_t operator[](int run) const { return words[run / 4 % 2].of[run % 4]; }
  };

  [[nodiscard]] RAGGEDMM_DEVICE Runs own_in(const StagedIntegers::Pairs& pairs, int panel) const {
    const auto& of_block = pairs[source_.warp() * 16 >> source_.kind().block_bits];
    return {of_block[2 * panel][isa::lane_index() % 4], of_block[2 * panel + 1][isa::lane_index() % 4]};
  }

  const StagedIntegers& staged_;
  const Scales& source_;
  uint32_t words_[kRunsInStage / 4]
                 [4];  // the first column in nibble 0 of either half, and the second in nibble 1
};

}  // namespace raggedmm::sm90
