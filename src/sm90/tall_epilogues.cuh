// The epilogues of tall tiles. A warp has 16 whole rows of a part, and so waits for no other warp.
#pragma once

#include <cstdint>

#include "device/activation.cuh"
#include "device/encode.cuh"
#include "sm90/tall_mainloop.cuh"

namespace raggedmm::sm90 {

inline constexpr int kWarpRows = 16;
inline constexpr int kWarpBoxBytes = kWarpRows * kSwizzleBytes;

// Writes a warp's box of 16 swizzled lines. Words 4i to 4i + 3 are squares of 8 lines by 16 bytes: lower and
// upper, and then the two to their right.
RAGGEDMM_DEVICE void stage_box(isa::SharedAddress box, const uint32_t (&words)[16]) {
  const uint32_t lane = isa::lane_index();
#pragma unroll
  for (int i = 0; i < 4; ++i)
    isa::store_matrices(box + swizzled(lane % kWarpRows, (2 * i + lane / kWarpRows) * 16), &words[4 * i]);
}

// Stores BF16 by TMA. There are no registers to hold a result back, nor memory to set aside for it. So the
// loader follows each tile with an empty stage, and all but a warp's first box wait there.
template <class Config>
class TallEpilogue {
 public:
  RAGGEDMM_DEVICE TallEpilogue(const QuantizedParams& params, Config::Shared& shared,
                               Config::Ring::Consumer& ring, int warp)
      : params_(params), shared_(shared), ring_(ring), warp_(warp) {}

  template <int kParts>
  RAGGEDMM_DEVICE void accept(const Tile& tile, float (&sums)[kParts][kPartSums]) {
    const int32_t column = Config::strip_column(params_.problem, tile, 0);
    const bool has_column_scales = params_.scales.right.format != Format::kFp8Squares && tile.depth > 0;
    const bool has_bias = params_.problem.bias.data != nullptr && tile.is_blank == 0;
    if (has_column_scales) scale_columns(tile, column, sums);
    if (has_bias) add_bias(tile, column, sums);

    const isa::SharedAddress in_stage = take_stage(tile);
    const auto box_at = [&](int index) {
      return index == 0 ? isa::shared_address(shared_.staging) + warp_ * kWarpBoxBytes
                        : in_stage + (index - 1) * kWarpBoxBytes;
    };
#pragma unroll
    for (int box = 0; box < 2 * kParts; ++box) {
      uint32_t words[16];
#pragma unroll
      for (int i = 0; i < 16; ++i)
        words[i] = isa::round_pair<Config::kDType>(sums[box / 2][box % 2 * 32 + 2 * i],
                                                   sums[box / 2][box % 2 * 32 + 2 * i + 1]);
      stage_box(box_at(box), words);
    }
    isa::fence_shared_for_async();
    isa::sync_warp();
    if (!isa::elect_one()) return;
#pragma unroll
    for (int box = 0; box < 2 * kParts; ++box) {
      Strip own{&params_.out, Config::slab_in(params_.problem.out, tile), column, tile.first_row, tile.rows};
      own.drop_rows(Parts<Config>::first_row(warp_ / 4, box / 2) + warp_ % 4 * kWarpRows);
      if (own.rows > 0)
        isa::store_box(own.map, own.clipped(box % 2 * kMmaRows), box_at(box), params_.out_policy);
    }
    isa::commit_copies();
  }

  RAGGEDMM_DEVICE void accept_nothing(const Tile& tile) { take_stage(tile); }

  // Gives back the last result's stage, once its stores have read it.
  RAGGEDMM_DEVICE void drain() {
    if (!holds_stage_) return;
    if (isa::elect_one()) isa::wait_for_copy_reads<0>();
    isa::sync_warp();
    ring_.release(stage_);
    holds_stage_ = false;
  }

 private:
  // Returns this warp's share of it.
  RAGGEDMM_DEVICE isa::SharedAddress take_stage(const Tile& tile) {
    drain();
    const uint32_t bytes = Config::result_stage_bytes(tile.rows);
    const uint32_t offset = ring_.wait(bytes);
    stage_ = ring_.latest();
    holds_stage_ = true;
    return isa::shared_address(shared_.pool) + offset + warp_ * (bytes / Config::kConsumerWarps);
  }

  // Calls change(sum, of_column(its column)) for every sum. The MMA's result is not transposed here.
  template <int kParts, class OfColumn, class Change>
  static RAGGEDMM_DEVICE void for_each_sum(float (&sums)[kParts][kPartSums], const OfColumn& of_column,
                                           const Change& change) {
    float loaded[Config::kStripColumns / isa::kWarpSize];
#pragma unroll
    for (int i = 0; i < Config::kStripColumns / isa::kWarpSize; ++i)
      loaded[i] = of_column(i * isa::kWarpSize + isa::lane_index());
#pragma unroll
    for (int i = 0; i < kPartSums / 2; ++i) {
      const int index = i / 2 * 4 + i % 2;
      const float value = isa::shuffle(loaded[i / 8], row_of_sum(index) % isa::kWarpSize);
#pragma unroll
      for (auto& part : sums) change(part[index], value), change(part[index + 2], value);
    }
  }

  template <int kParts>
  RAGGEDMM_DEVICE void scale_columns(const Tile& tile, int32_t first,
                                     float (&sums)[kParts][kPartSums]) const {
    const Matrix own = params_.scales.right.blocks.of(tile.group);
    for_each_sum(
        sums, [&](uint32_t column) { return scale_of_column(own, tile, first + column); },
        [](float& sum, float scale) { sum *= scale; });
  }

  template <int kParts>
  RAGGEDMM_DEVICE void add_bias(const Tile& tile, int32_t first, float (&sums)[kParts][kPartSums]) const {
    const Matrix& bias = params_.problem.bias;
    const device::Elements<Config::kDType> elements(bias.data, params_.problem.bias_dtype);
    for_each_sum(
        sums,
        [&](uint32_t column) {
          return elements.widen(elements.load_bits(
              bias.offset(tile.group, 0, std::min<uint32_t>(first + column, tile.columns - 1))));
        },
        [](float& sum, float value) { sum += value; });
  }

  const QuantizedParams& params_;
  Config::Shared& shared_;
  Config::Ring::Consumer& ring_;
  int warp_;
  Config::Ring::Ticket stage_;
  bool holds_stage_ = false;
};

// Applies the activation, and writes it as fp8_1x128. Four lanes hold both halves of a row's 128 features,
// and so all of a scale's block. It rounds where the separate kernels do.
template <class Config>
class QuantizingEpilogue {
 public:
  RAGGEDMM_DEVICE QuantizingEpilogue(const QuantizedParams& params, Config::Shared& shared,
                                     Config::Ring::Consumer& /*ring*/, int warp)
      : params_(params), box_(shared.staging[0][0] + warp * kWarpBoxBytes), warp_(warp) {}

  RAGGEDMM_DEVICE void accept(const Tile& tile, const float (&sums)[2][kPartSums]) const {
    // Values 0, 1, 4 and 5 of each octet are in the thread's first row, and the others in its second.
    Octet values[kOctets];
    with_curve(params_.activation.curve, [&](auto curve) {
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const auto half = [&](int part) {
          return Octet::of([&](int j) { return sums[part][device::kOctet * i + j]; });
        };
        values[i] = device::activate_octet<decltype(curve)::value, Config::kDType>(params_.activation,
                                                                                   {half(0), half(1)});
      }
    });

    const int32_t column = Config::strip_column(params_.problem, tile, 0);
    const int32_t rows = tile.rows - warp_ * kWarpRows;
    const int64_t first_row = tile.first_row + warp_ * kWarpRows;
    uint32_t words[2 * kOctets];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto value = [&](int i, int j) { return values[i][j / 2 * 4 + 2 * half + j % 2]; };
      float largest = 0;
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i)
        largest = isa::max_or_nan(largest, std::fabs(value(i / 4, i % 4)));
      const BlockScale<Format::kFp8Strips> scale(device::largest_over_lanes<4>(largest));
#pragma unroll
      for (int i = 0; i < kOctets; ++i)
        words[2 * i + half] = device::encode_word(scale, [&](int j) { return value(i, j); });
      const Matrix& scales = params_.out_scales;
      if (const int32_t row = isa::lane_index() / 4 + 8 * half; row < rows && isa::lane_index() % 4 == 0)
        static_cast<uint32_t*>(scales.data)[scales.offset(0, first_row + row, column / kFp8Block)] =
            scale.bits();
    }
    isa::sync_warp();
    stage_box(isa::shared_address(box_), words);
    isa::sync_warp();
    store_codes(first_row, rows, column, tile.columns);
  }

  RAGGEDMM_DEVICE void accept_nothing(const Tile& /*tile*/) const {}
  RAGGEDMM_DEVICE void drain() const {}

 private:
  using Octet = device::Octet<Config::kDType>;
  static constexpr int kOctets = kPartSums / device::kOctet;

  // A staged word has two codes from the first half of its 16, and two from the second.
  RAGGEDMM_DEVICE void store_codes(int64_t first_row, int32_t rows, int32_t first_column,
                                   int32_t columns) const {
    const Matrix& out = params_.problem.out;
    const int32_t byte = isa::lane_index() % 8 * 16;
#pragma unroll
    for (int i = 0; i < kWarpRows / 4; ++i) {
      const int32_t row = 4 * i + isa::lane_index() / 8;
      const Octet staged = reinterpret_cast<const Octet&>(box_[swizzled(row, byte)]);
      const uint32_t* from = staged.words;
      if (row < rows && first_column + byte < columns) {
        *reinterpret_cast<Octet*>(static_cast<uint8_t*>(out.data) + (first_row + row) * out.row_stride +
                                  first_column + byte) = {
            isa::low_halves(from[0], from[1]), isa::low_halves(from[2], from[3]),
            isa::high_halves(from[0], from[1]), isa::high_halves(from[2], from[3])};
      }
    }
  }

  const QuantizedParams& params_;
  uint8_t* box_;
  int32_t warp_;
};

}  // namespace raggedmm::sm90
