// The epilogue of a streaming kernel. A thread has both halves of its features, so it runs the activation in
// its own registers, and stores from them. It rounds where the separate kernels do.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/activation.cuh"
#include "kernels/device/elements.cuh"
#include "kernels/device/encode.cuh"
#include "kernels/gemm/sm90/streaming/mainloops.cuh"

namespace raggedmm::streaming {

// A thread's sums of a pass, with their bias, and rounded.
template <class Config>
class Rounded {
 public:
  using Two = device::Packed<Config::kDType, 2>;  // a feature's halves
  struct Eight {
    Two at[kStrips][2];
  };

  // The mainloops have no register left for the bias, so it waits in L2.
  explicit RAGGEDMM_DEVICE Rounded(const Pass& pass) {
    if (const void* bias = own_bias(pass)) isa::prefetch_line(bias);
  }

  template <int kOwnStrips, int kEights>
  RAGGEDMM_DEVICE void take(const Pass& pass, const Sums<kOwnStrips, kEights>& sums) {
    const device::Elements<Config::kDType> at(own_bias(pass), pass.product.problem.bias_dtype);
    const float own = at.widen(at.data == nullptr ? at.minus_zero() : at.load_bits(0));
    for (Eight& each : eights_) each = {};
#pragma unroll
    for (int strip = 0; strip < kOwnStrips; ++strip) {
      const int first_lane = isa::lane_index() / 4 * 4 + strip * kHalves;
      const float bias[] = {isa::shuffle(own, first_lane), isa::shuffle(own, first_lane + 1)};
#pragma unroll
      for (int i = 0; i < 2 * kEights; ++i)
        eights_[i / 2].at[strip][i % 2] =
            Two::of([&](int half) { return sums[strip][i / 2][2 * half + i % 2] + bias[half]; });
    }
  }

  // The rest move up through the registers, so that a loop over them need not be unrolled.
  RAGGEDMM_DEVICE Eight next_eight() {
    const Eight first = eights_[0];
#pragma unroll
    for (int i = 1; i < kMaxRows / kRowStep; ++i) eights_[i - 1] = eights_[i];
    return first;
  }

 private:
  // A feature's four lanes take one value each. Null if there is none.
  static RAGGEDMM_DEVICE void* own_bias(const Pass& pass) {
    if (!pass.product.has_bias || pass.tile.is_blank != 0) return nullptr;
    const Matrix& bias = pass.product.halves[isa::lane_index() % kHalves].bias;
    if (bias.data == nullptr) return nullptr;
    const int32_t feature =
        pass.first_feature + isa::lane_index() / kHalves % kStrips * kStripFeatures + feature_in_strip();
    const int64_t offset = bias.offset(pass.tile.group, 0, std::min(feature, pass.tile.columns - 1));
    return static_cast<uint8_t*>(bias.data) + offset * size_of(pass.product.problem.bias_dtype);
  }

  Eight eights_[kMaxRows / kRowStep];
};

template <class Config>
class Epilogue {
 public:
  RAGGEDMM_DEVICE Epilogue(const Params& params, Config::Shared& shared) : params_(params), shared_(shared) {}

  RAGGEDMM_DEVICE void finish(const Pass& pass, Rounded<Config>& rounded) {
#pragma unroll 1
    for (int32_t first_row = 0; first_row < pass.tile.rows; first_row += kRowStep)
      finish_eight(Places(pass, first_row), rounded.next_eight());
  }

 private:
  using Two = Rounded<Config>::Two;
  using Values = Rounded<Config>::Eight;

  template <class Visitor>
  static RAGGEDMM_DEVICE void for_each_place(const Visitor& visit) {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) visit(i % kStrips, i / kStrips);
  }

  // A thread's two rows among eight, and its feature in each strip.
  struct Places {
    const Product& product;
    int32_t group, row, feature;
    int32_t rows_left, features_left;

    RAGGEDMM_DEVICE Places(const Pass& pass, int32_t first_row)
        : product(pass.product),
          group(pass.tile.group),
          row(pass.tile.first_row + first_row + first_row_in_eight()),
          feature(pass.first_feature + feature_in_strip()),
          rows_left(pass.tile.first_row + pass.tile.rows - row),
          features_left(std::min(pass.tile.columns - feature, product.strips * kStripFeatures)) {}

    [[nodiscard]] RAGGEDMM_DEVICE bool has(int strip, int odd) const {
      return odd < rows_left && strip * kStripFeatures < features_left;
    }

    // The strides count Elements.
    template <class Element, class Bits>
    RAGGEDMM_DEVICE void store(const Matrix& to, uint32_t column_stride, const Bits& bits) const {
      Element* first = static_cast<Element*>(to.data) + to.offset(group, row, 0) + feature * column_stride;
      for_each_place([&](int strip, int odd) {
        if (has(strip, odd))
          (first + odd * to.row_stride)[strip * kStripFeatures * column_stride] =
              static_cast<Element>(bits(strip, odd));
      });
    }
  };

  RAGGEDMM_DEVICE void finish_eight(const Places& places, Values values) {
    const Product& product = places.product;
    const auto word = [&](int strip, int odd) { return values.at[strip][odd].words[0]; };
    if (product.result != Result::kSums) {
#pragma unroll 1
      for (int half = 0; half < kHalves && product.halves[0].pre.data != nullptr; ++half) {
        const Matrix& pre = product.halves[half].pre;
        places.template store<uint16_t>(pre, static_cast<uint32_t>(pre.column_stride),
                                        [&](int strip, int odd) { return word(strip, odd) >> 16 * half; });
      }
      activate_all(product.activation, values);
      if constexpr (Config::kIsFp8) {
        if (product.result == Result::kCodes) return store_codes(places, values);
      }
      if (product.activation.is_gated()) return places.template store<uint16_t>(product.problem.out, 1, word);
    }
    places.template store<uint32_t>(product.problem.out, 1, word);
  }

  // With a gate, each result is in the first half.
  static RAGGEDMM_DEVICE void activate_all(const Activation& activation, Values& values) {
    with_formula(activation.formula, [&](auto formula) {
      constexpr Formula kFormula = decltype(formula)::value;
      for_each_place([&](int strip, int odd) {
        const Two pre = values.at[strip][odd];
        values.at[strip][odd] = Two::of([&](int half) {
          if (kFormula.is_gated && half == 1) return 0.0F;
          return activate<device::Math, kFormula>(activation, pre[half], pre[1]).value;
        });
      });
    });
  }

  RAGGEDMM_DEVICE void store_codes(const Places& places, const Values& values) {
    float largest[2] = {};
    for_each_place([&](int strip, int odd) {
      if (places.has(strip, odd))
        largest[odd] = isa::max_or_nan(largest[odd], std::fabs(values.at[strip][odd][0]));
    });
    take_largest_in_cluster(largest);
    const Matrix& scales = places.product.out_scales;
    uint32_t codes[2];
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const BlockScale<Format::kFp8Block1x128> scale(largest[odd], places.product.out_rounding);
      codes[odd] = device::encode_word(scale, [&](int i) { return values.at[i % kStrips][odd][0]; });
      if (places.feature % kFp8Block == 0 && places.has(0, odd))
        static_cast<uint32_t*>(scales.data)[scales.offset(0, places.row + odd, places.feature / kFp8Block)] =
            scale.bits();
    }
    places.template store<uint8_t>(places.product.problem.out, 1,
                                   [&](int strip, int odd) { return codes[odd] >> 8 * strip; });
  }

  static RAGGEDMM_DEVICE void take_largest_in_warp(float (&largest)[2]) {
#pragma unroll
    for (int distance = 4; distance < isa::kWarpSize; distance *= 2) {
      for (float& own : largest) own = isa::max_or_nan(own, isa::shuffle_xor(own, distance));
    }
  }

  // Each four lanes of a warp send its maxima to one block, and read those of every eighth warp.
  RAGGEDMM_DEVICE void take_largest_in_cluster(float (&largest)[2]) {
    take_largest_in_warp(largest);
    const auto blocks = static_cast<int>(Config::cluster_size(params_));
    const int quad = isa::lane_index() / 4;
    auto& of_warp = shared_.maxima.of_warp[exchanges_.slot()];
    isa::Barrier& have_come = shared_.maxima.have_come[exchanges_.slot()];
    if (isa::thread_index() == 0)
      isa::arrive_expecting(have_come, sizeof of_warp[0] * blocks * kConsumerWarps);
    if (quad < blocks) {
      const int32_t words[4] = {static_cast<int32_t>(bits_of(largest[0])),
                                static_cast<int32_t>(bits_of(largest[1]))};
      const uint32_t warp = Config::rank(params_) * kConsumerWarps + isa::thread_index() / isa::kWarpSize;
      isa::send_to_block(of_warp[warp][isa::lane_index() % 4], words, have_come, quad);
    }
    isa::wait(have_come, exchanges_.parity());
    ++exchanges_.count;
    for (int warp = quad; warp < blocks * kConsumerWarps; warp += isa::kWarpSize / 4) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd)
        largest[odd] = isa::max_or_nan(largest[odd], of_warp[warp][isa::lane_index() % 4][odd]);
    }
    take_largest_in_warp(largest);
  }

  const Params& params_;
  Config::Shared& shared_;
  device::PipelineState<2> exchanges_;
};

}  // namespace raggedmm::streaming
