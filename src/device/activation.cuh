// An ActivationStep on four features of one row. The fused epilogues and the separate kernel share this, and
// so give the same bits.
#pragma once

#include "core/activation.hpp"
#include "core/steps.hpp"
#include "device/packed.cuh"
#include "device/scan.cuh"
#include "isa/math.cuh"

namespace raggedmm::device {

struct Math {
  static constexpr float kLog2OfE = 1.44269504F;

  static RAGGEDMM_DEVICE float exp(float x) { return isa::exp2(x * kLog2OfE); }
  // One tanh.approx would be cheaper, but loses all relative accuracy for negative x.
  static RAGGEDMM_DEVICE float sigmoid(float x) { return isa::reciprocal(1 + isa::exp2(x * -kLog2OfE)); }
  static RAGGEDMM_DEVICE float erf(float x) { return isa::erf(x); }
  static RAGGEDMM_DEVICE float min(float a, float b) { return isa::min_or_nan(a, b); }
  static RAGGEDMM_DEVICE float max(float a, float b) { return isa::max_or_nan(a, b); }
};

inline constexpr int kQuad = 4;
inline constexpr int kQuadsInPartialSum = kFeaturesInPartialSum / kQuad;

template <DType kDType>
using Quad = Packed<kDType, kQuad>;

template <DType kDType>
struct QuadPair {
  Quad<kDType> gate, up;

  // Between two quads as they lie in an interleaved row, and their gate and up values. For 16-bit types.
  [[nodiscard]] RAGGEDMM_DEVICE QuadPair separated() const {
    return {{isa::low_halves(gate.words[0], gate.words[1]), isa::low_halves(up.words[0], up.words[1])},
            {isa::high_halves(gate.words[0], gate.words[1]), isa::high_halves(up.words[0], up.words[1])}};
  }
  [[nodiscard]] RAGGEDMM_DEVICE QuadPair interleaved() const {
    return {{isa::low_halves(gate.words[0], up.words[0]), isa::high_halves(gate.words[0], up.words[0])},
            {isa::low_halves(gate.words[1], up.words[1]), isa::high_halves(gate.words[1], up.words[1])}};
  }
};

template <Curve kCurve, DType kDType>
RAGGEDMM_DEVICE Quad<kDType> activate_quad(const Activation& activation, const QuadPair<kDType>& pre) {
  return Quad<kDType>::of(
      [&](int i) { return activate<Math, kCurve>(activation, pre.gate[i], pre.up[i]).value; });
}

template <DType kDType>
struct QuadGradient {
  Quad<kDType> activations;
  QuadPair<kDType> grad_pre;
  float partial_sum;  // over the 16 lanes that hold a row's 64 features
};

// For whole warps. Features past the last must be zero in `pre` and in `grad`.
template <DType kDType>
RAGGEDMM_DEVICE QuadGradient<kDType> differentiate_quad(const Activation& activation,
                                                        const QuadPair<kDType>& pre, const Quad<kDType>& grad,
                                                        float row_weight) {
  using Own = Quad<kDType>;
  Activated results[kQuad];
  with_curve(activation.curve, [&](auto curve) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i)
      results[i] = activate<Math, decltype(curve)::value>(activation, pre.gate[i], pre.up[i]);
  });
  const Own values = Own::of([&](int i) { return results[i].value; });
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) sum = isa::multiply_add(grad[i], values[i], sum);
  return {Own::of([&](int i) { return row_weight * values[i]; }),
          {Own::of([&](int i) { return row_weight * grad[i] * results[i].by_gate; }),
           Own::of([&](int i) { return row_weight * grad[i] * results[i].by_up; })},
          sum_over_lanes<kQuadsInPartialSum>(sum)};
}

}  // namespace raggedmm::device
