// The 16-bit mainloop of a streaming kernel. It sums in the order of Hopper's other kernels, and so gives
// their bits: mma.sync rounds 16-bit products as wgmma does. It lets each warp go its own pace, and costs
// only the rows that there are.
#pragma once

#include <cstdint>
#include <utility>

#include "kernels/gemm/sm90/expanders.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"
#include "kernels/gemm/sm90/streaming/config.cuh"
#include "kernels/isa/mma.cuh"

namespace raggedmm::streaming {

using sm90::Fragments;

// For each strip and each eight rows: the first half's sums of the thread's two rows, and then the second's.
template <int kOwnStrips, int kEights>
using Sums = float[kOwnStrips][kEights][4];

RAGGEDMM_DEVICE int32_t feature_in_strip() { return isa::thread_index() / 4; }
RAGGEDMM_DEVICE int32_t first_row_in_eight() { return isa::lane_index() % 4 * 2; }

// A warp's MMA takes eight lines of either half. The shuffle keeps ptxas from working out every loop's
// addresses once, before all of them, for which there are no registers.
RAGGEDMM_DEVICE sm90::OwnLines own_lines() {
  const auto thread = static_cast<uint32_t>(isa::shuffle(isa::thread_index(), isa::lane_index()));
  return {thread / 4, thread / isa::kWarpSize * 8 + thread % 8 + thread / 8 % 2 * kStripFeatures};
}

// What a mainloop works on.
struct Pass {
  const Product& product;
  const Tile& tile;
  int32_t first_feature;
};

// The words of 8-bit weights' scales for the thread's two columns of one strip, in one stage.
template <bool kMayBeSkewed>
class StagedScales {
 public:
  StagedScales() = default;
  RAGGEDMM_DEVICE StagedScales(const Pass& pass, int strip, sm90::OwnLines /*lines*/) {
#pragma unroll
    for (int half = 0; half < kHalves && kMayBeSkewed; ++half) {
      const uint8_t* row = scales_of(pass.product, pass.tile, half,
                                     pass.first_feature + strip * kStripFeatures + feature_in_strip(), false);
      skew_bits_[half] = reinterpret_cast<uintptr_t>(row) % sizeof(uint32_t) * 8;
    }
  }

  RAGGEDMM_DEVICE void trade_with(StagedScales& other) { std::swap(skew_bits_, other.skew_bits_); }

  RAGGEDMM_DEVICE void begin_stage(const uint8_t* stage, uint32_t scales, int strip) {
    next_ = reinterpret_cast<const Words*>(stage + scales) + strip * kStripFeatures + feature_in_strip();
  }

  template <int kLines>
  RAGGEDMM_DEVICE void next(uint32_t (&lines)[kLines][2]) {
    constexpr int kPitch = kScaleLineBytes / sizeof(Words);
#pragma unroll
    for (auto& line : lines) {
      const Words own = *next_;
      next_ += kPitch;
      const Words later = kMayBeSkewed && (skew_bits_[0] | skew_bits_[1]) != 0 ? *next_ : own;
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        line[half] = isa::shift_pair_right(own.of_half[half], later.of_half[half],
                                           kMayBeSkewed ? skew_bits_[half] : 0);
    }
  }

 private:
  struct alignas(8) Words {
    uint32_t of_half[kHalves];
  };

  const Words* next_ = nullptr;
  uint32_t skew_bits_[kHalves] = {};
};

// The same, for 4-bit weights.
template <class Config, sm90::ScaleKind kKind>
class OwnScales : public sm90::StagedColumns<Config, kKind> {
 public:
  RAGGEDMM_DEVICE OwnScales(const Pass& pass, int strip, sm90::OwnLines lines)
      : sm90::StagedColumns<Config, kKind>(
            pass.product.halves[0].scales, pass.product.staging,
            [&](int half) {
              return scale_row_of(
                  pass.product, pass.tile, half,
                  pass.first_feature + strip * kStripFeatures + static_cast<int32_t>(lines.first_column));
            },
            typename Config::Stage(pass.product, pass.product.strips, pass.tile.rows).scales -
                strip * kStripBytes,
            strip * kHalves * kStripFeatures + lines.first_column) {}

  RAGGEDMM_DEVICE void begin_stage(const uint8_t* stage, uint32_t /*scales*/, int strip) {
    strip_ = stage + ptrdiff_t{strip} * kStripBytes;
    word_ = 0;
  }

  template <int kLines>
  RAGGEDMM_DEVICE void next(uint32_t (&lines)[kLines][2]) {
#pragma unroll
    for (auto& line : lines) {
      const auto loaded = this->take(strip_, word_++);
      line[0] = loaded.scales[0];
      line[1] = loaded.scales[1];
    }
  }

 private:
  const uint8_t* strip_ = nullptr;
  int word_ = 0;
};

// For weights that an MMA takes as they are. A step is 32 bytes of each line.
class Unexpanded {
 public:
  using Scales = StagedScales<false>;
  static constexpr bool kScalesSums = false;
  static constexpr int kMissingBits = 0;
  static constexpr bool kMayBeLarge = false;
  static constexpr bool kIsLight = false;  // the fast way would gain nothing, and spill

  RAGGEDMM_DEVICE Unexpanded(const uint8_t* strip, Scales& /*scales*/, sm90::OwnLines lines)
      : strip_(isa::shared_address(strip)), own_(swizzled(lines.for_matrices, isa::lane_index() / 16 * 16)) {}

  RAGGEDMM_DEVICE void expand(int /*panel*/, Fragments& fragments) const {
#pragma unroll
    for (int step = 0; step < 4; ++step)
      isa::load_matrices(fragments.of_step[step], strip_ + (own_ ^ step * 32));
  }

 private:
  isa::SharedAddress strip_;
  uint32_t own_;
};

template <class Config, class Expander, int kOwnStrips, int kEights>
class MmaLoop {
 public:
  using Sums = streaming::Sums<kOwnStrips, kEights>;

  explicit RAGGEDMM_DEVICE MmaLoop(const Pass& pass)
      : pass_(pass),
        layout_(pass.product, kOwnStrips, kEights * kRowStep),
        lines_(own_lines()),
        scales_{{pass, 0, lines_}, {pass, kOwnStrips - 1, lines_}} {}

  RAGGEDMM_DEVICE void multiply(const uint8_t* pool, Config::Ring::Consumer& ring, Sums& sums) {
    const float factor = missing_factor();
#pragma unroll 1
    for (int32_t k = 0; k < pass_.tile.depth; k += Config::kStageDepth) {
      add_stage(pool + ring.wait(layout_.bytes), sums);
      isa::sync_warp();
      ring.template release<0>();
    }
    if constexpr (Expander::kMissingBits > 0) {
      const float of_half[] = {isa::shuffle(factor, 0), isa::shuffle(factor, 1)};
#pragma unroll
      for (int i = 0; i < kOwnStrips * kEights * 4; ++i)
        sums[i / 4 / kEights][i / 4 % kEights][i % 4] *= of_half[i / 2 % 2];
    }
  }

 private:
  using StripSums = float[kEights][4];

  // NVFP4's, for the lane's half. It is loaded first to hide its latency.
  [[nodiscard]] RAGGEDMM_DEVICE float missing_factor() const {
    if constexpr (Expander::kMissingBits == 0) return 1;
    const Product& product = pass_.product;
    return product.left_scales.of_group(pass_.tile.group) *
           product.halves[isa::lane_index() % kHalves].scales.of_group(pass_.tile.group) *
           (1 << Expander::kMissingBits);
  }

  RAGGEDMM_DEVICE Expander expander_of(const uint8_t* stage, int strip, Expander::Scales& scales) const {
    scales.begin_stage(stage, layout_.scales, strip);
    return Expander(stage + ptrdiff_t{strip} * kStripBytes, scales, lines_);
  }

  RAGGEDMM_DEVICE void add_stage(const uint8_t* stage, Sums& sums) {
    const isa::SharedAddress left = isa::shared_address(stage) + layout_.left;
    if constexpr (Expander::kIsLight) {
      if (add_together(std::make_integer_sequence<int, kOwnStrips>(), stage, left, sums)) return;
    }
    if constexpr (!Expander::kIsLight || Expander::kMayBeLarge) {
      // The strips trade registers, so that one copy of the code serves both.
#pragma unroll 1
      for (int strip = 0; strip < kOwnStrips; ++strip) {
        Expander expander = expander_of(stage, strip, scales_[0]);
        if constexpr (Expander::kIsLight) expander.take_for_large(true);
        add_one(expander, left, sums[0]);
        scales_[0].trade_with(scales_[kOwnStrips - 1]);
#pragma unroll
        for (int i = 0; i < 4 * kEights; ++i)
          std::swap(sums[0][i / 4][i % 4], sums[kOwnStrips - 1][i / 4][i % 4]);
      }
    }
  }

  // The fast way: with no branch among its MMAs, and one load of the rows for all strips. It declines large
  // scales.
  template <int... kStrip>
  RAGGEDMM_DEVICE bool add_together(std::integer_sequence<int, kStrip...> /*strips*/, const uint8_t* stage,
                                    isa::SharedAddress left, Sums& sums) {
    Expander expanders[] = {expander_of(stage, kStrip, scales_[kStrip])...};
    if constexpr (Expander::kMayBeLarge) {
      if ((expanders[kStrip].are_large() || ...)) return false;
      (expanders[kStrip].take_for_large(false), ...);
    }
    add_panels<kOwnStrips>(expanders, left, sums);
    return true;
  }

  static RAGGEDMM_DEVICE void add_one(Expander& expander, isa::SharedAddress left, StripSums& sums) {
    if constexpr (Expander::kScalesSums) {
      StripSums product = {};
      add_panels<1>(&expander, left, &product);
#pragma unroll
      for (int i = 0; i < 4 * kEights; ++i)
        sums[i / 4][i % 4] =
            isa::multiply_add(product[i / 4][i % 4], expander.scale_of_sum(i), sums[i / 4][i % 4]);
    } else {
      add_panels<1>(&expander, left, &sums);
    }
  }

  template <int kCount>
  static RAGGEDMM_DEVICE void add_panels(Expander* expanders, isa::SharedAddress left, StripSums* sums) {
    const uint32_t own = swizzled(isa::lane_index() % 8, isa::lane_index() / 8 * 16);
#pragma unroll
    for (int panel = 0; panel < Config::kLeftPanels; ++panel) {
      Fragments fragments[kCount];
#pragma unroll
      for (int strip = 0; strip < kCount; ++strip) expanders[strip].expand(panel, fragments[strip]);
#pragma unroll
      for (int step = 0; step < 4; step += 2) {
        uint32_t rows[kEights][4];
#pragma unroll
        for (int eight = 0; eight < kEights; ++eight)
          isa::load_matrices(rows[eight],
                             left + (panel * kEights + eight) * 8 * kSwizzleBytes + (own ^ step * 32));
#pragma unroll
        for (int i = 0; i < 2 * kCount * kEights; ++i) {
          const int later = i / (kCount * kEights);
          const int strip = i / kEights % kCount;
          isa::mma<Config::kDType>(sums[strip][i % kEights], fragments[strip].of_step[step + later],
                                   &rows[i % kEights][2 * later]);
        }
      }
    }
  }

  const Pass& pass_;
  Config::Stage layout_;
  sm90::OwnLines lines_;
  Expander::Scales scales_[kStrips];
};

}  // namespace raggedmm::streaming
