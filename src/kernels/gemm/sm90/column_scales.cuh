// The words of scales for the two columns that a thread expands.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/gemm/pipeline/epilogue.cuh"
#include "kernels/gemm/sm90/scale_loader.cuh"
#include "kernels/isa/math.cuh"

namespace raggedmm::sm90 {

template <class Config, bool kMayBeSkewed>
class ColumnScales {
 public:
  RAGGEDMM_DEVICE ColumnScales(const Params& params, Config::Shared& shared, int warpgroup)
      : params_(params),
        ring_(shared.scales),
        place_(Ring::place_of_row(warpgroup * kMmaRows + column_of_sum(0))) {}

  // Columns that are 8 apart have the same skew.
  RAGGEDMM_DEVICE void begin_tile(const Tile& tile, int32_t strip_column) {
    if (!is_skewed()) return;
    const int strip = isa::thread_index() / isa::kWarpgroupSize;
    skew_bits_ = 8 * skew_of(scales_of_strip<Config>(params_, strip).blocks.of(tile.group), tile.group,
                             first_scale_row<Config>(params_, strip, strip_column) + column_of_sum(0));
    read<1>(&last_);
  }

  template <int kLines>
  RAGGEDMM_DEVICE void next(uint32_t (&lines)[kLines][2]) {
    if (is_skewed()) {
      read_skewed(lines);
    } else {
      read<kLines>(lines);
    }
  }

  RAGGEDMM_DEVICE void end_tile() { ring_.end_tile(Release()); }

 private:
  using Ring = Config::ScaleRing;
  // The scales of FP8 rows are in the same lines, and are read later.
  using Release =
      std::conditional_t<Config::kWidensToFp8, typename Ring::KeepChunk, typename Ring::ArriveAsWarp>;

  // Beside FP8 rows, a branch would cost more than a shift by zero.
  [[nodiscard]] RAGGEDMM_DEVICE bool is_skewed() const {
    return Config::kWidensToFp8 || (kMayBeSkewed && params_.are_scales_skewed);
  }

  template <int kLines>
  RAGGEDMM_DEVICE void read(uint32_t (*lines)[2]) {
    struct alignas(kLines * sizeof(uint32_t)) Words {
      uint32_t of_line[kLines];
    };
    const uint32_t* own = ring_.wait() + place_;
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const Words words = *reinterpret_cast<const Words*>(own + Ring::place_of_row(8 * column));
#pragma unroll
      for (int i = 0; i < kLines; ++i) lines[i][column] = words.of_line[i];
    }
    ring_.advance(kLines, Release());
  }

  template <int kLines>
  RAGGEDMM_DEVICE void read_skewed(uint32_t (&lines)[kLines][2]) {
#pragma unroll
    for (auto& words : lines) {
      uint32_t later[2];
      read<1>(&later);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        words[i] = isa::shift_pair_right(last_[i], later[i], skew_bits_);
        last_[i] = later[i];
      }
    }
  }

  const Params& params_;
  Ring::Reader ring_;
  uint32_t place_;
  uint32_t skew_bits_ = 0;
  uint32_t last_[2] = {};
};

}  // namespace raggedmm::sm90
