// The epilogues of tall tiles. A warp has 16 whole rows, and so waits for no other warp of its block.
#pragma once

#include <cstdint>

#include "device/activation.cuh"
#include "device/encode.cuh"
#include "sm90/tall_mainloop.cuh"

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
  RAGGEDMM_DEVICE TallEpilogue(const QuantizedParams& params, Config::Shared& shared, int warp)
      : params_(params),
        boxes_(isa::shared_address(shared.staging) + warp * kStrips * kWarpBoxBytes),
        warp_(warp) {}

  RAGGEDMM_DEVICE void accept(const Tile& tile, TallSums& sums) const {
    if (params_.scales.right.format != Format::kFp8Squares && tile.depth > 0) scale_columns(tile, sums);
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

  const QuantizedParams& params_;
  isa::SharedAddress boxes_;
  int32_t warp_;
};

// Applies the activation, and writes it as fp8_1x128. It rounds where the separate kernels do. A scale's 128
// features lie in four lanes of this block, and in the same four of the cluster's other block.
template <class Config>
class QuantizingEpilogue {
 public:
  RAGGEDMM_DEVICE QuantizingEpilogue(const QuantizedParams& params, Config::Shared& shared, int warp)
      : params_(params),
        box_(shared.staging[0][0] + warp * kWarpBoxBytes),
        exchange_(shared.exchange, warp),
        warp_(warp) {}

  RAGGEDMM_DEVICE void accept(const Tile& tile, const TallSums& sums) {
    Octet values[kOctets];
    with_curve(params_.activation.curve, [&](auto curve) {
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const auto of_strip = [&](int strip) {
          return Octet::of([&](int j) { return sums[strip * kSumsInStrip + device::kOctet * i + j]; });
        };
        values[i] = device::activate_octet<decltype(curve)::value, Config::kDType>(
            params_.activation, {of_strip(0), of_strip(1)});
      }
    });
    // Values 0, 1, 4 and 5 of each octet are in the thread's upper row, and the others in its lower one.
    const auto value = [&](int half, int i, int j) { return values[i][j / 2 * 4 + 2 * half + j % 2]; };

    float largest[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i)
        largest[half] = isa::max_or_nan(largest[half], std::fabs(value(half, i / 4, i % 4)));
      largest[half] = device::largest_over_lanes<4>(largest[half]);
    }
    if (tile.first_column + kStripColumns < tile.columns) exchange_.take_larger(largest);

    const int32_t rows = tile.rows - warp_ * kWarpRows;
    const int64_t first_row = tile.first_row + warp_ * kWarpRows;
    const bool writes_scales = Config::Cluster::rank() == 0 && isa::lane_index() % 4 == 0;
    uint32_t words[2 * kOctets];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const BlockScale<Format::kFp8Strips> scale(largest[half]);
#pragma unroll
      for (int i = 0; i < kOctets; ++i)
        words[2 * i + half] = device::encode_word(scale, [&](int j) { return value(half, i, j); });
      const Matrix& scales = params_.out_scales;
      if (const int32_t row = isa::lane_index() / 4 + 8 * half; writes_scales && row < rows)
        static_cast<uint32_t*>(
            scales.data)[scales.offset(0, first_row + row, tile.first_column / kFp8Block)] = scale.bits();
    }
    isa::sync_warp();
    stage_box(isa::shared_address(box_), words);
    isa::sync_warp();
    store_codes(first_row, rows, Config::strip_column(params_.problem, tile, 0));
  }

  RAGGEDMM_DEVICE void drain() const {}

 private:
  using Octet = device::Octet<Config::kDType>;
  static constexpr int kOctets = kSumsInStrip / device::kOctet;

  // A staged word has two codes from the first half of its 16, and two from the second. The strip is whole.
  RAGGEDMM_DEVICE void store_codes(int64_t first_row, int32_t rows, int32_t first_column) const {
    const Matrix& out = params_.problem.out;
    const int32_t byte = isa::lane_index() % 4 * 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int32_t row = isa::lane_index() / 4 + 8 * half;
      const Octet staged = reinterpret_cast<const Octet&>(box_[swizzled(row, byte)]);
      const uint32_t* from = staged.words;
      if (row < rows) {
        *reinterpret_cast<Octet*>(static_cast<uint8_t*>(out.data) + (first_row + row) * out.row_stride +
                                  first_column + byte) = {
            isa::low_halves(from[0], from[1]), isa::low_halves(from[2], from[3]),
            isa::high_halves(from[0], from[1]), isa::high_halves(from[2], from[3])};
      }
    }
  }

  const QuantizedParams& params_;
  uint8_t* box_;
  Config::Exchange exchange_;
  int32_t warp_;
};

}  // namespace raggedmm::sm90
