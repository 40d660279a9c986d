// The consumers: four warps that take each pass through a mainloop and the epilogue. They store only what
// came through the ring or the queue, and so need not wait for the previous kernel.
#pragma once

#include <cstdint>

#include "kernels/gemm/sm90/integer_expander.cuh"
#include "kernels/gemm/sm90/streaming/epilogue.cuh"
#include "kernels/gemm/sm90/streaming/fp8_loops.cuh"
#include "kernels/gemm/sm90/streaming/mainloops.cuh"

namespace raggedmm::streaming {

template <class Config>
class Consumer {
 public:
  RAGGEDMM_DEVICE Consumer(const Params& params, Config::Shared& shared)
      : params_(params), pool_(shared.pool), ring_(shared.ring), epilogue_(params, shared) {}

  RAGGEDMM_DEVICE void take(const Product& product, const Tile& tile) {
    const typename Config::Passes passes(params_, product, tile);
#pragma unroll 1
    for (int32_t feature = passes.first; feature < passes.end; feature += passes.step) {
      const Pass pass{product, tile, feature};
      Rounded<Config> rounded(pass);
      multiply(pass, rounded);
      epilogue_.finish(pass, rounded);
    }
  }

 private:
  template <Format kFormat, bool kIsPrepared>
  using Nibbles = sm90::NibbleExpander<
      Config, kFormat, kIsPrepared,
      OwnScales<Config, kIsPrepared ? sm90::ScaleKind::kAlignedBytes : sm90::ScaleKind::kBytes>>;
  template <sm90::ScaleKind kKind>
  using Integers = sm90::IntegerExpander<Config, kKind, OwnScales<Config, kKind>>;
  template <bool kIsMx>
  using Bytes = sm90::ByteExpander<Config, kIsMx, StagedScales<kIsMx>>;

  RAGGEDMM_DEVICE void multiply(const Pass& pass, Rounded<Config>& rounded) {
    const Scales& scales = pass.product.halves[0].scales;
    if constexpr (Config::kMethod == Method::kExpandNibbles) {
      scales.format == Format::kMxFp4 ? expand_nibbles<Format::kMxFp4>(pass, rounded)
                                      : expand_nibbles<Format::kNvFp4>(pass, rounded);
    } else if constexpr (Config::kMethod == Method::kExpandIntegers) {
      using enum sm90::ScaleKind;
      const sm90::ScaleKind kind = sm90::kind_of<Config::kDType>(scales);
      if constexpr (Config::kDType == DType::kBFloat16) {
        if (kind == kSimple) return multiply_with<Integers<kSimple>>(pass, rounded);
      }
      kind == kNative ? multiply_with<Integers<kNative>>(pass, rounded)
                      : multiply_with<Integers<kAny>>(pass, rounded);
    } else if constexpr (Config::kMethod == Method::kExpandBytes) {
      has_byte_scales(scales.format) ? multiply_with<Bytes<true>>(pass, rounded)
                                     : multiply_with<Bytes<false>>(pass, rounded);
    } else {
      multiply_with<Unexpanded>(pass, rounded);
    }
  }

  template <Format kFormat>
  RAGGEDMM_DEVICE void expand_nibbles(const Pass& pass, Rounded<Config>& rounded) {
    pass.product.halves[0].scales.is_prepared ? multiply_with<Nibbles<kFormat, true>>(pass, rounded)
                                              : multiply_with<Nibbles<kFormat, false>>(pass, rounded);
  }

  // Each number of strips and each height has its own loop. The sums must not outlive its branch: ptxas would
  // copy them, and spill.
  template <class Expander, int kOwnStrips = 1, int kRows = Config::kHeightStep>
  RAGGEDMM_DEVICE void multiply_with(const Pass& pass, Rounded<Config>& rounded) {
    if constexpr (kOwnStrips < kStrips && kRows == Config::kHeightStep) {
      if (pass.product.strips > kOwnStrips) return multiply_with<Expander, kOwnStrips + 1>(pass, rounded);
    }
    if constexpr (kRows < max_rows(kOwnStrips)) {
      if (pass.tile.rows > kRows)
        return multiply_with<Expander, kOwnStrips, kRows + Config::kHeightStep>(pass, rounded);
    }
    constexpr int kEights = kRows / kRowStep;
    Sums<kOwnStrips, kEights> sums = {};
    if (pass.tile.depth > 0) {
      if constexpr (Config::kMethod == Method::kNibblesToFp8) {
        NibbleFp8Loop<Config, kOwnStrips, kEights>::multiply(pass, pool_, ring_, sums);
      } else if constexpr (Config::kIsFp8) {
        Fp8Loop<Config, kOwnStrips, kEights>::multiply(pass, pool_, ring_, sums);
      } else {
        MmaLoop<Config, Expander, kOwnStrips, kEights>(pass).multiply(pool_, ring_, sums);
      }
    }
    rounded.take(pass, sums);
  }

  const Params& params_;
  const uint8_t* pool_;
  Config::Ring::Consumer ring_;
  Epilogue<Config> epilogue_;
};

}  // namespace raggedmm::streaming
