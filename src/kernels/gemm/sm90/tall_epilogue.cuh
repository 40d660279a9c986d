// The epilogue of tall tiles. A warp has 16 whole rows, and so waits for no other warp of its block.
#pragma once

#include <cstdint>

#include "kernels/gemm/sm90/tall_mainloop.cuh"
#include "kernels/isa/narrow_floats.cuh"

namespace raggedmm::sm90 {

inline constexpr int kWarpRows = 16;
inline constexpr int kWarpBoxBytes = kWarpRows * kSwizzleBytes;

// The line that this lane addresses, among four squares of a box.
RAGGEDMM_DEVICE uint32_t line_of_squares(int index) {
  const uint32_t lane = isa::lane_index();
  return swizzled(lane % kWarpRows, (2 * index + lane / kWarpRows) * 16);
}

// Writes into a warp's box of 16 swizzled lines. Words 4i to 4i + 3 are squares of 8 lines by 16 bytes: upper
// and lower, and then the two to their right.
template <int kCount>
RAGGEDMM_DEVICE void stage_box(isa::SharedAddress box, const uint32_t (&words)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount / 4; ++i) isa::store_matrices(box + line_of_squares(i), &words[4 * i]);
}

// Calls visit(row, first column, its place) for this lane's share of a box of 16-bit values.
template <class Visitor>
RAGGEDMM_DEVICE void for_each_octet_in_box(const Visitor& visit) {
  constexpr int kOctetsInLine = kStripColumns / kOctet;
  const int32_t column = isa::lane_index() % kOctetsInLine * kOctet;
#pragma unroll
  for (int first = 0; first < kWarpRows; first += isa::kWarpSize / kOctetsInLine) {
    const int32_t row = first + isa::lane_index() / kOctetsInLine;
    visit(row, column, swizzled(row, column * sizeof(uint16_t)));
  }
}

RAGGEDMM_DEVICE void round_strip(const TallSums& sums, int strip, uint32_t (&words)[kSumsInStrip / 2]) {
#pragma unroll
  for (int i = 0; i < kSumsInStrip / 2; ++i) {
    const int first = strip * kSumsInStrip + 2 * i;
    words[i] = isa::round_pair<DType::kBFloat16>(sums[first], sums[first + 1]);
  }
}

// Calls change(sum, of_column(its strip, its column)) for every sum. A column past the edge counts as the
// last.
template <class Config, class OfColumn, class Change>
RAGGEDMM_DEVICE void for_each_sum(const Problem& problem, const Tile& tile, TallSums& sums,
                                  const OfColumn& of_column, const Change& change) {
  float loaded[kStrips * kStripColumns / isa::kWarpSize];
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    const uint32_t column =
        Config::strip_column(problem, tile, i / 2) + i % 2 * isa::kWarpSize + isa::lane_index();
    loaded[i] = of_column(i / 2, std::min<uint32_t>(column, tile.columns - 1));
  }
#pragma unroll
  for (int i = 0; i < kStrips * kSumsInStrip / 2; ++i) {
    const int index = i / 2 * 4 + i % 2;
    const float value = isa::shuffle(loaded[i / 8], static_cast<int>(row_of_sum(index) % isa::kWarpSize));
    change(sums[index], value);
    change(sums[index + 2], value);
  }
}

// Unless the mainloop has applied the weights' scales.
template <class Config>
RAGGEDMM_DEVICE void scale_columns(const Params& params, const Tile& tile, TallSums& sums) {
  if (has_square_blocks(params.scales.right.format) || tile.depth == 0) return;
  for_each_sum<Config>(
      params.problem, tile, sums,
      [&](int strip, uint32_t column) { return scale_of_column<Config>(params, tile, strip, column); },
      [](float& sum, float scale) { sum *= scale; });
}

template <class Config>
RAGGEDMM_DEVICE void add_bias(const Params& params, const Tile& tile, TallSums& sums) {
  const Problem& problem = params.problem;
  const Matrix& second = Config::has_up(problem) ? problem.up_bias : problem.bias;
  if ((problem.bias.data == nullptr && second.data == nullptr) || tile.is_blank != 0) return;
  for_each_sum<Config>(
      problem, tile, sums,
      [&](int strip, uint32_t column) {
        const Matrix& bias = strip == 0 ? problem.bias : second;
        const device::Elements<Config::kDType> elements(bias.data, problem.bias_dtype);
        return elements.widen(bias.data == nullptr ? elements.minus_zero()
                                                   : elements.load_bits(bias.offset(tile.group, 0, column)));
      },
      [](float& sum, float value) { sum += value; });
}

// Stores BF16 by TMA, from a box for each strip.
template <class Config>
class TallEpilogue {
 public:
  RAGGEDMM_DEVICE TallEpilogue(const Params& params, Config::Shared& shared, int warp)
      : params_(params), boxes_(shared.staging[0][0] + warp * kStrips * kWarpBoxBytes), warp_(warp) {}

  RAGGEDMM_DEVICE void accept(const Tile& tile, TallSums& sums) {
    scale_columns<Config>(params_, tile, sums);
    add_bias<Config>(params_, tile, sums);
    stage(tile, &params_.out, sums);
  }

  // Starts to store the last tile, unless that has been done. It takes long, so the next tile's MMAs go
  // first.
  RAGGEDMM_DEVICE void send_staged() {
    if (staged_.rows <= 0) return;
    send(staged_, [&] {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        isa::store_box(Config::kRaggedDepth ? staged_.map : &params_.out,
                       staged_.clipped(strip * Config::kClusterSize * kStripColumns), box(strip),
                       params_.out_policy);
      }
    });
    staged_.rows = 0;
  }

  // Waits until all but so many of the latest stores have read their boxes.
  template <int kPending = 0>
  RAGGEDMM_DEVICE void drain() const {
    if (isa::elect_one()) isa::wait_for_copy_reads<kPending>();
    isa::sync_warp();
  }

 protected:
  [[nodiscard]] RAGGEDMM_DEVICE isa::SharedAddress box(int index) const {
    return isa::shared_address(boxes_) + index * kWarpBoxBytes;
  }

  [[nodiscard]] RAGGEDMM_DEVICE Strip own_rows(const Tile& tile, const void* map) const {
    Strip own{map, Config::slab_in(params_.problem.out, tile), 0, tile.first_row, tile.rows};
    own.drop_rows(warp_ * kWarpRows);
    return own;
  }

  // Once every lane has written its part, one of them calls issue_stores().
  template <class IssueStores>
  static RAGGEDMM_DEVICE void send(const Strip& rows, const IssueStores& issue_stores) {
    isa::fence_shared_for_async();
    isa::sync_warp();
    if (isa::elect_one()) {
      if (rows.rows > 0) issue_stores();
      isa::commit_copies();
    }
    isa::sync_warp();
  }

  RAGGEDMM_DEVICE void stage(const Tile& tile, const void* map, const TallSums& sums) {
    drain();
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      uint32_t words[kSumsInStrip / 2];
      round_strip(sums, strip, words);
      stage_box(box(strip), words);
    }
    staged_ = own_rows(tile, map);
    staged_.column = Config::strip_column(params_.problem, tile, 0);
  }

  const Params& params_;
  uint8_t* boxes_;
  int32_t warp_;
  Strip staged_;
};

}  // namespace raggedmm::sm90
