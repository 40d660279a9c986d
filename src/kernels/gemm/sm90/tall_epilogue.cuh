// The epilogue of tall tiles. A warp has 16 whole rows, and so waits for no other warp of its block.
#pragma once

#include <cstdint>

#include "kernels/gemm/sm90/tall_mainloop.cuh"
#include "kernels/isa/narrow_floats.cuh"

namespace raggedmm::sm90 {

inline constexpr int kWarpRows = 16;
inline constexpr int kWarpBoxBytes = kWarpRows * kSwizzleBytes;

// Writes into a warp's box of 16 swizzled lines. Words 4i to 4i + 3 are squares of 8 lines by 16 bytes: upper
// and lower, and then the two to their right.
template <int kCount>
RAGGEDMM_DEVICE void stage_box(isa::SharedAddress box, const uint32_t (&words)[kCount]) {
  const uint32_t lane = isa::lane_index();
#pragma unroll
  for (int i = 0; i < kCount / 4; ++i)
    isa::store_matrices(box + swizzled(lane % kWarpRows, (2 * i + lane / kWarpRows) * 16), &words[4 * i]);
}

// Stores BF16 by TMA, from a box for each strip.
template <class Config>
class TallEpilogue {
 public:
  RAGGEDMM_DEVICE TallEpilogue(const Params& params, Config::Shared& shared, int warp)
      : params_(params),
        boxes_(isa::shared_address(shared.staging) + warp * kStrips * kWarpBoxBytes),
        warp_(warp) {}

  RAGGEDMM_DEVICE void accept(const Tile& tile, TallSums& sums) const {
    if (!has_square_blocks(params_.scales.right.format) && tile.depth > 0) scale_columns(tile, sums);
    if (params_.problem.bias.data != nullptr && tile.is_blank == 0) add_bias(tile, sums);
    drain();
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int first = strip * kSumsInStrip;
      uint32_t words[kSumsInStrip / 2];
#pragma unroll
      for (int i = 0; i < kSumsInStrip / 2; ++i)
        words[i] = isa::round_pair<Config::kDType>(sums[first + 2 * i], sums[first + 2 * i + 1]);
      stage_box(boxes_ + strip * kWarpBoxBytes, words);
    }
    isa::fence_shared_for_async();
    isa::sync_warp();

    Strip own{&params_.out, Config::slab_in(params_.problem.out, tile), 0, tile.first_row, tile.rows};
    own.drop_rows(warp_ * kWarpRows);
    if (own.rows > 0 && isa::elect_one()) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        isa::store_box(own.map, own.clipped(Config::strip_column(params_.problem, tile, strip)),
                       boxes_ + strip * kWarpBoxBytes, params_.out_policy);
      isa::commit_copies();
    }
    isa::sync_warp();
  }

  // Waits until every store has read its box.
  RAGGEDMM_DEVICE void drain() const {
    if (isa::elect_one()) isa::wait_for_copy_reads<0>();
    isa::sync_warp();
  }

 private:
  // Calls change(sum, of_column(its column)) for every sum.
  template <class OfColumn, class Change>
  RAGGEDMM_DEVICE void for_each_sum(const Tile& tile, TallSums& sums, const OfColumn& of_column,
                                    const Change& change) const {
    float loaded[kStrips * kStripColumns / isa::kWarpSize];
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i)
      loaded[i] = of_column(Config::strip_column(params_.problem, tile, i / 2) + i % 2 * isa::kWarpSize +
                            isa::lane_index());
#pragma unroll
    for (int i = 0; i < kStrips * kSumsInStrip / 2; ++i) {
      const int index = i / 2 * 4 + i % 2;
      const float value = isa::shuffle(loaded[i / 8], static_cast<int>(row_of_sum(index) % isa::kWarpSize));
      change(sums[index], value);
      change(sums[index + 2], value);
    }
  }

  RAGGEDMM_DEVICE void scale_columns(const Tile& tile, TallSums& sums) const {
    const Matrix own = params_.scales.right.blocks.of(tile.group);
    for_each_sum(
        tile, sums, [&](uint32_t column) { return scale_of_column(own, tile, column); },
        [](float& sum, float scale) { sum *= scale; });
  }

  RAGGEDMM_DEVICE void add_bias(const Tile& tile, TallSums& sums) const {
    const Matrix& bias = params_.problem.bias;
    const device::Elements<Config::kDType> elements(bias.data, params_.problem.bias_dtype);
    for_each_sum(
        tile, sums,
        [&](uint32_t column) {
          return elements.widen(
              elements.load_bits(bias.offset(tile.group, 0, std::min<uint32_t>(column, tile.columns - 1))));
        },
        [](float& sum, float value) { sum += value; });
  }

  const Params& params_;
  isa::SharedAddress boxes_;
  int32_t warp_;
};

}  // namespace raggedmm::sm90
