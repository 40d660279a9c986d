// An epilogue that rounds a strip to 16 bits, and gives it to a sink. Where registers allow, that happens
// during the next tile's MMAs, so the tensor cores never wait for it, and stores come spread out.
#pragma once

#include <type_traits>
#include <variant>

#include "kernels/gemm/pipeline/epilogue.cuh"
#include "kernels/gemm/pipeline/pending_strip.cuh"

namespace raggedmm::pipeline {

// Sink::take(strip, to_the_end) takes the strip's next chunk, or all that are left.
template <class Config, class Sink>
class RoundingEpilogue {
 public:
  static constexpr int kRowStep = Config::k16BitRowStep;

  RAGGEDMM_DEVICE RoundingEpilogue(const Params& params, Config::Shared& shared, int warp)
      : sink_(params, shared, warp) {}

  // The last strip must have left by now.
  template <int kCount, class AnyBias>
  RAGGEDMM_DEVICE void accept(const Tile& /*tile*/, const Strip& strip, const float (&sums)[kCount],
                              const AnyBias& bias) {
    fill([&](PendingStrip<Config>& own) { own.hold(strip, sums, bias); });
  }

  // For a strip that lies past the edge.
  RAGGEDMM_DEVICE void accept_nothing(const Strip& strip) {
    if constexpr (Sink::kTakesEveryStrip) fill([&](PendingStrip<Config>& own) { own.hold_anything(strip); });
  }

  RAGGEDMM_DEVICE void advance(bool to_the_end) {
    if constexpr (Config::kHoldsStrips) sink_.take(pending_, to_the_end);
  }

  RAGGEDMM_DEVICE void drain() const { sink_.drain(); }

 private:
  template <class Hold>
  RAGGEDMM_DEVICE void fill(const Hold& hold) {
    if constexpr (Config::kHoldsStrips) {
      hold(pending_);
    } else {
      PendingStrip<Config> own;
      hold(own);
      sink_.take(own, true);
    }
  }

  Sink sink_;
  std::conditional_t<Config::kHoldsStrips, PendingStrip<Config>, std::monostate> pending_;
};

}  // namespace raggedmm::pipeline
