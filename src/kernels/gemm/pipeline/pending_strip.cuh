// A strip that was rounded into spare registers, and leaves them a chunk at a time during the next tile's
// MMAs.
#pragma once

#include <cstdint>

#include "kernels/device/static_switch.cuh"
#include "kernels/gemm/pipeline/epilogue.cuh"
#include "kernels/isa/narrow_floats.cuh"

namespace raggedmm::pipeline {

// A warp moves squares of 16 by 16 between its sums and a swizzled line for each row. This is the lane's own
// 8 columns in one row of the first square.
template <class Config>
RAGGEDMM_DEVICE uint32_t place_in_square() {
  const uint32_t lane = isa::lane_index();
  const uint32_t column = Config::thread_in_strip() / isa::kWarpSize * 16 + lane / 8 % 2 * 8;
  return swizzled(lane / 16 * 8 + lane % 8, column * sizeof(uint16_t));
}

template <class Config>
class PendingStrip {
 public:
  static constexpr int kChunkRows = Config::k16BitStagedRows;

  // The rows that are still held.
  [[nodiscard]] RAGGEDMM_DEVICE const Strip& rest() const { return rest_; }

  // Nothing may be left of the last strip.
  template <int kCount, class AnyBias>
  RAGGEDMM_DEVICE void hold(const Strip& strip, const float (&sums)[kCount], const AnyBias& bias) {
    if (bias.applies()) {
      round<kCount>([&](int i) { return bias.applied(sums[i], i); });
    } else {
      round<kCount>([&](int i) { return sums[i]; });
    }
    hold_anything(strip);
  }

  RAGGEDMM_DEVICE void hold_anything(const Strip& strip) {
    rest_ = strip;
    chunk_ = 0;
  }

  RAGGEDMM_DEVICE void drop_chunk() {
    rest_.drop_rows(kChunkRows);
    ++chunk_;
  }

  // Writes the first chunk of the rest, as a swizzled line for each row.
  RAGGEDMM_DEVICE void stage_chunk(isa::SharedAddress buffer) const {
    const isa::SharedAddress own = buffer + place_in_square<Config>();
    device::static_switch<0, Config::kPendingRows / kChunkRows>(chunk_, [&](auto chunk) {
#pragma unroll
      for (int row = 0; row < kChunkRows; row += 16) {
        isa::store_matrices_transposed(own + row * kSwizzleBytes,
                                       &rounded_[(decltype(chunk)::value * kChunkRows + row) / 4]);
      }
    });
  }

 private:
  template <int kCount, class Value>
  RAGGEDMM_DEVICE void round(const Value& value) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      rounded_[i / 2] = isa::round_pair<Config::kDType>(value(i), value(i + 1));
  }

  Strip rest_;
  int chunk_ = 0;
  uint32_t rounded_[Config::kPendingRows / 4] = {};
};

}  // namespace raggedmm::pipeline
