// The epilogue for 16-bit results.
//
// A strip is rounded into spare registers at once, and leaves them a chunk at a time during the next tile's
// MMAs. The tensor cores then never wait for a store, and the stores come spread out, not in bursts.
#pragma once

#include <cstdint>

#include "device/static_switch.cuh"
#include "sm90/epilogue.cuh"

namespace raggedmm::sm90 {

template <class Config>
class NarrowEpilogue {
 public:
  static constexpr int kRowStep = Config::kNarrowRowStep;

  RAGGEDMM_DEVICE NarrowEpilogue(const Params& params, Staging<Config>& staging)
      : params_(params), staging_(staging) {}

  // The last strip must be fully stored by now.
  template <int kCount>
  RAGGEDMM_DEVICE void accept(const Tile& /*tile*/, const Strip& strip, const float (&sums)[kCount],
                              const Bias<Config>& bias) {
    if (bias.applies()) {
      round<kCount>([&](int i) { return sums[i] + bias.of_sum(i); });
    } else {
      round<kCount>([&](int i) { return sums[i]; });
    }
    pending_ = strip;
    chunk_ = 0;
  }

  // Stores the next chunk of the last strip, or all that is left of it.
  RAGGEDMM_DEVICE void advance(bool to_the_end) {
#pragma unroll 1
    while (pending_.rows > 0) {
      store_chunk();
      if (!to_the_end) break;
    }
  }

 private:
  static constexpr int kChunkRows = Config::kNarrowStagedRows;

  template <int kCount, class Value>
  RAGGEDMM_DEVICE void round(const Value& value) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      rounded_[i / 2] = isa::round_pair<Config::kDType>(value(i), value(i + 1));
  }

  RAGGEDMM_DEVICE void store_chunk() {
    const isa::SharedAddress buffer = isa::shared_address(staging_.acquire());
    // A warp stores squares of 16 by 16. Each lane gives the address of 8 columns in one row.
    const uint32_t lane = isa::lane_index();
    const uint32_t column = thread_in_warpgroup() / isa::kWarpSize * 16 + lane / 8 % 2 * 8;
    const isa::SharedAddress own = buffer + swizzled(lane / 16 * 8 + lane % 8, column * sizeof(uint16_t));
    device::static_switch<0, kMaxRows / kChunkRows>(chunk_++, [&](auto chunk) {
#pragma unroll
      for (int row = 0; row < kChunkRows; row += 16) {
        isa::store_matrices_transposed(own + row * kSwizzleBytes,
                                       &rounded_[(decltype(chunk)::value * kChunkRows + row) / 4]);
      }
    });
    staging_.send([&] { isa::store_box(pending_.map, pending_.clipped(0), buffer, params_.out_policy); });
    pending_.drop_rows(kChunkRows);
  }

  const Params& params_;
  Staging<Config>& staging_;
  Strip pending_;
  int chunk_ = 0;
  uint32_t rounded_[kMaxRows / 4] = {};
};

}  // namespace raggedmm::sm90
