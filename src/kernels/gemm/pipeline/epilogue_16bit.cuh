// The epilogue for 16-bit results. It stores a strip during the next tile's MMAs, so the tensor cores never
// wait for a store, and the stores come spread out, not in bursts.
#pragma once

#include <cstdint>

#include "kernels/gemm/pipeline/epilogue.cuh"
#include "kernels/gemm/pipeline/pending_strip.cuh"

namespace raggedmm::pipeline {

template <class Config>
class Epilogue16Bit {
 public:
  static constexpr int kRowStep = Config::k16BitRowStep;

  RAGGEDMM_DEVICE Epilogue16Bit(const Params& params, Config::Shared& shared, int warp)
      : params_(params), staging_(shared, warp) {}

  // The last strip must be fully stored by now.
  template <int kCount>
  RAGGEDMM_DEVICE void accept(const Tile& /*tile*/, const Strip& strip, const float (&sums)[kCount],
                              const Bias<Config>& bias) {
    if constexpr (Config::kWidensToFp8) {  // its mainloop needs the registers
      PendingStrip<Config> own;
      own.hold(strip, sums, bias);
      store(own, true);
    } else {
      pending_.hold(strip, sums, bias);
    }
  }

  // Stores the next chunk of the last strip, or all that is left of it.
  RAGGEDMM_DEVICE void advance(bool to_the_end) {
    if constexpr (!Config::kWidensToFp8) store(pending_, to_the_end);
  }

  RAGGEDMM_DEVICE void accept_nothing(const Strip& /*strip*/) const {}
  RAGGEDMM_DEVICE void drain() const { staging_.drain(); }

 private:
  RAGGEDMM_DEVICE void store(PendingStrip<Config>& strip, bool to_the_end) {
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

  const Params& params_;
  Staging<Config> staging_;
  PendingStrip<Config> pending_;
};

}  // namespace raggedmm::pipeline
