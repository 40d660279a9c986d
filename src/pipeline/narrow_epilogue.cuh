// The epilogue for 16-bit results. It stores a strip during the next tile's MMAs, so the tensor cores never
// wait for a store, and the stores come spread out, not in bursts.
#pragma once

#include <cstdint>

#include "pipeline/epilogue.cuh"
#include "pipeline/held_strip.cuh"

namespace raggedmm::pipeline {

template <class Config>
class NarrowEpilogue {
 public:
  static constexpr int kRowStep = Config::kNarrowRowStep;

  RAGGEDMM_DEVICE NarrowEpilogue(const Params& params, Config::Shared& shared, int warp)
      : params_(params), staging_(shared, warp) {}

  // The last strip must be fully stored by now.
  template <int kCount>
  RAGGEDMM_DEVICE void accept(const Tile& /*tile*/, const Strip& strip, const float (&sums)[kCount],
                              const Bias<Config>& bias) {
    held_.hold(strip, sums, bias);
  }

  // Stores the next chunk of the last strip, or all that is left of it.
  RAGGEDMM_DEVICE void advance(bool to_the_end) {
#pragma unroll 1
    while (held_.rest().rows > 0) {
      const isa::SharedAddress buffer = isa::shared_address(staging_.acquire());
      held_.stage_chunk(buffer);
      staging_.send(
          [&] { isa::store_box(held_.rest().map, held_.rest().clipped(0), buffer, params_.out_policy); });
      held_.drop_chunk();
      if (!to_the_end) break;
    }
  }

  RAGGEDMM_DEVICE void accept_nothing(const Strip& /*strip*/) const {}
  RAGGEDMM_DEVICE void drain() const { staging_.drain(); }

 private:
  const Params& params_;
  Staging<Config> staging_;
  HeldStrip<Config> held_;
};

}  // namespace raggedmm::pipeline
