// An ActivationStep on eight features of one row. The fused products and the separate kernel share this, and
// so give the same bits.
#pragma once

#include <numbers>

#include "core/activation.hpp"
#include "core/steps.hpp"
#include "kernels/device/packed.cuh"
#include "kernels/device/scan.cuh"
#include "kernels/isa/math.cuh"

namespace raggedmm::device {

struct Math {
  static constexpr float kLog2OfE = std::numbers::log2e_v<float>;

  static RAGGEDMM_DEVICE float exp(float x) { return isa::exp2(x * kLog2OfE); }
  // One tanh.approx would be cheaper, but loses all relative accuracy for negative x.
  static RAGGEDMM_DEVICE float sigmoid(float x) { return isa::reciprocal(1 + isa::exp2(x * -kLog2OfE)); }
  static RAGGEDMM_DEVICE float reciprocal(float x) { return isa::reciprocal(x); }
  static RAGGEDMM_DEVICE float tanh(float x) { return isa::tanh(x); }
  static RAGGEDMM_DEVICE float erf(float x) { return isa::erf(x); }
  static RAGGEDMM_DEVICE float min(float a, float b) { return isa::min_or_nan(a, b); }
  static RAGGEDMM_DEVICE float max(float a, float b) { return isa::max_or_nan(a, b); }
  static RAGGEDMM_DEVICE float multiply_add(float a, float b, float sum) {
    return isa::multiply_add(a, b, sum);
  }
};

inline constexpr int kOctetsInPartialSum = kFeaturesInPartialSum / kOctet;

template <DType kDType>
using Octet = Packed<kDType, kOctet>;

template <DType kDType>
struct GateUpOctets {
  Octet<kDType> gate, up;

  // Between two octets as they lie in an interleaved row, and their gate and up values. For 16-bit types.
  [[nodiscard]] RAGGEDMM_DEVICE GateUpOctets separated() const {
    GateUpOctets pair;
#pragma unroll
    for (int i = 0; i < kOctet / 2; ++i) {
      const uint32_t* words = &(i < 2 ? gate : up).words[i % 2 * 2];
      pair.gate.words[i] = isa::low_halves(words[0], words[1]);
      pair.up.words[i] = isa::high_halves(words[0], words[1]);
    }
    return pair;
  }

  [[nodiscard]] RAGGEDMM_DEVICE GateUpOctets interleaved() const {
    GateUpOctets pair;
#pragma unroll
    for (int i = 0; i < kOctet / 2; ++i) {
      uint32_t* words = &(i < 2 ? pair.gate : pair.up).words[i % 2 * 2];
      words[0] = isa::low_halves(gate.words[i], up.words[i]);
      words[1] = isa::high_halves(gate.words[i], up.words[i]);
    }
    return pair;
  }
};

template <Formula kFormula, DType kDType>
RAGGEDMM_DEVICE Octet<kDType> activate_octet(const Activation& activation, const GateUpOctets<kDType>& pre) {
  return Octet<kDType>::of(
      [&](int i) { return activate<Math, kFormula>(activation, pre.gate[i], pre.up[i]).value; });
}

template <DType kDType>
struct OctetGradient {
  Octet<kDType> activations;
  GateUpOctets<kDType> grad_pre;
  float partial_sum;  // over the 8 lanes that hold 64 features of a row
};

// For whole warps. Features past the last must be zero in `pre` and in `grad`.
template <Formula kFormula, DType kDType>
RAGGEDMM_DEVICE OctetGradient<kDType> differentiate_octet(const Activation& activation,
                                                          const GateUpOctets<kDType>& pre,
                                                          const Octet<kDType>& grad, float row_weight) {
  using Own = Octet<kDType>;
  Activated results[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) results[i] = activate<Math, kFormula>(activation, pre.gate[i], pre.up[i]);
  const Own values = Own::of([&](int i) { return results[i].value; });
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) sum = isa::multiply_add(grad[i], values[i], sum);
  return {Own::of([&](int i) { return row_weight * values[i]; }),
          {Own::of([&](int i) { return row_weight * grad[i] * results[i].by_gate; }),
           Own::of([&](int i) { return row_weight * grad[i] * results[i].by_up; })},
          sum_over_lanes<kOctetsInPartialSum>(sum)};
}

}  // namespace raggedmm::device
