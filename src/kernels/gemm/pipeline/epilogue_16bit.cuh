// The epilogue for 16-bit results, which TMA stores.
#pragma once

#include "kernels/gemm/pipeline/rounding_epilogue.cuh"

namespace raggedmm::pipeline {

template <class Config>
class StripStore {
 public:
  static constexpr bool kTakesEveryStrip = false;

  RAGGEDMM_DEVICE StripStore(const Params& params, Config::Shared& shared, int warp)
      : params_(params), staging_(shared, warp) {}

  RAGGEDMM_DEVICE void take(PendingStrip<Config>& strip, bool to_the_end) {
#pragma unroll 1
    while (strip.rest().rows > 0) {
      const isa::SharedAddress buffer = isa::shared_address(staging_.acquire());
      strip.stage_chunk(buffer);
      staging_.send(
          [&] { isa::store_box(strip.rest().map, strip.rest().clipped(0), buffer, params_.out_policy); });
      strip.drop_chunk();
      if (!to_the_end) break;
    }
  }

  RAGGEDMM_DEVICE void drain() const { staging_.drain(); }

 private:
  const Params& params_;
  Staging<Config> staging_;
};

template <class Config>
using Epilogue16Bit = RoundingEpilogue<Config, StripStore<Config>>;

}  // namespace raggedmm::pipeline
