// The epilogue of the layer's first product. As each chunk of a held strip passes through shared memory,
// every thread takes two quads of one row from it, and writes their activations straight to global memory.
//
//   | Weights            | A block's two strips          | A thread's quads                 | It writes |
//   |--------------------|-------------------------------|----------------------------------|-----------|
//   | gate and up, apart | 64 gate and the same 64 up    | one from each warpgroup's chunk  | 1 quad    |
//   | interleaved        | each its own 64 columns       | neighbours in its own chunk      | 1 quad    |
//   | no gate            | each its own 64 columns       | neighbours in its own chunk      | 2 quads   |
//
// So the weights are loaded as they are stored, whichever dimension is contiguous.
#pragma once

#include <cstdint>

#include "device/activation.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/held_strip.cuh"

namespace raggedmm::sm90 {

template <class Config>
class ActivationEpilogue {
 public:
  static constexpr int kRowStep = Config::kNarrowRowStep;

  RAGGEDMM_DEVICE ActivationEpilogue(const FusedParams& params, Staging<Config>& staging)
      : params_(params), step_(params.step), staging_(staging) {}

  template <int kCount>
  RAGGEDMM_DEVICE void accept(const Tile& /*tile*/, const Strip& strip, const float (&sums)[kCount],
                              const Bias<Config>& bias) {
    held_.hold(strip, sums, bias);
  }

  RAGGEDMM_DEVICE void advance(bool to_the_end) {
    held_.release(
        to_the_end, [&] { return staging_.next(); }, [&](const uint8_t* /*buffer*/) { activate_chunk(); });
  }

 private:
  using Quad = device::Quad<Config::kDType>;
  static_assert(HeldStrip<Config>::kChunkRows * kStripColumns == 2 * device::kQuad * isa::kWarpgroupSize);

  RAGGEDMM_DEVICE void activate_chunk() const {
    const bool is_split = params_.problem.has_up;
    isa::sync_threads(is_split ? kWarpgroups : staging_.warpgroup(),
                      isa::kWarpgroupSize << (is_split ? 1 : 0));

    const uint32_t element =
        is_split ? isa::thread_index() * device::kQuad : thread_in_warpgroup() * 2 * device::kQuad;
    const uint32_t line = element / kStripColumns;
    const uint32_t column = held_.rest().column + element % kStripColumns;
    if (static_cast<int32_t>(line) >= held_.rest().rows ||
        column >= static_cast<uint32_t>(params_.problem.shape.columns))
      return;
    const uint32_t row = held_.rest().row + line;
    const uint8_t* first = staging_.current_of(is_split ? 0 : staging_.warpgroup()) +
                           swizzled(line, element % kStripColumns * sizeof(uint16_t));
    device::QuadPair<Config::kDType> pre{
        *reinterpret_cast<const Quad*>(first),
        *reinterpret_cast<const Quad*>(first + (is_split ? Staging<Config>::kWarpgroupBytes : sizeof(Quad)))};

    if (step_.pre.gate.data != nullptr) {
      Quad* gate = quad_in<Quad>(step_.pre.gate, row, column);
      *gate = pre.gate;
      *(is_split ? quad_in<Quad>(step_.pre.up, row, column) : gate + 1) = pre.up;
    }
    const bool is_interleaved = !is_split && step_.activation.is_gated();
    if (is_interleaved) pre = pre.separated();
    Quad* out = quad_in<Quad>(step_.activations, row, is_interleaved ? column / 2 : column);
    with_curve(step_.activation.curve, [&](auto curve) {
      constexpr Curve kCurve = decltype(curve)::value;
      out[0] = device::activate_quad<kCurve>(step_.activation, pre);
      if constexpr (kCurve == Curve::kReluSquared)
        out[1] = device::activate_quad<kCurve, Config::kDType>(step_.activation, {pre.up, {}});
    });
  }

  const FusedParams& params_;
  const ActivationStep& step_;
  Staging<Config>& staging_;
  HeldStrip<Config> held_;
};

}  // namespace raggedmm::sm90
