// The one table of activations, with their formulas and derivatives. Python, validation and every path of
// every back end read it.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/host_device.hpp"

namespace raggedmm {

enum class Curve : uint8_t { kSilu, kSigmoid, kErf, kReluSquared, kCappedSilu, kSitu };

// What a kernel is compiled for. Without a gate, the curve is the whole activation.
struct Formula {
  Curve curve = Curve::kSilu;
  bool is_gated = true;

  bool operator==(const Formula&) const = default;
};

inline constexpr float kNoLimit = std::numeric_limits<float>::infinity();

struct Activation {
  Formula formula;
  float alpha = 1;
  float beta = 0;
  float limit = kNoLimit;
  float up_offset = 0;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool is_gated() const { return formula.is_gated; }
};

struct ActivationRow {
  const char* name;
  Activation defaults;
  bool takes_alpha = false;
  bool takes_limit = false;
};

// In the order of raggedmm_activation.
inline constexpr std::array kActivations = [] {
  using enum Curve;
  constexpr float kTanhAlpha = 1.5957691F;  // 2 sqrt(2 / pi), as (1 + tanh(x)) / 2 is sigmoid(2x)
  constexpr float kTanhBeta = 0.044715F * kTanhAlpha;
  constexpr bool kUngated = false;
  return std::array{
      ActivationRow{"swiglu", {{kSilu}}, false, true},
      ActivationRow{"gpt_oss", {{kSigmoid}, 1.702F, 0, 7, 1}, true, true},
      ActivationRow{"geglu", {{kErf}}, false, true},
      ActivationRow{"geglu_tanh", {{kSigmoid}, kTanhAlpha, kTanhBeta}, false, true},
      ActivationRow{"relu2", {{kReluSquared, kUngated}}},
      ActivationRow{"swiglustep", {{kCappedSilu}, 1, 0, 7}, false, true},
      ActivationRow{"situ", {{kSitu}, 4, 0, 25}, true, true},
      ActivationRow{"reglu2", {{kReluSquared}}},
      ActivationRow{"silu", {{kSigmoid, kUngated}}},
      ActivationRow{"gelu", {{kErf, kUngated}}},
      ActivationRow{"gelu_tanh", {{kSigmoid, kUngated}, kTanhAlpha, kTanhBeta}},
  };
}();

// A forward pass uses only the value, and the compiler drops the rest.
struct Activated {
  float value;
  float by_gate;
  float by_up;
};

// Math is a back end's sigmoid, tanh, erf, exp, reciprocal, multiply_add, min and max. The last two must pass
// a NaN on.
template <class Math>
struct Curves {
  template <Curve kCurve>
  using Of = std::integral_constant<Curve, kCurve>;

  // SwiGLU with no limit, which is worth a shorter path than kSigmoid.
  static RAGGEDMM_HOST_DEVICE Activated of(Of<Curve::kSilu> /*tag*/, const Activation& /*own*/, float gate,
                                           float up) {
    const float share = Math::sigmoid(gate);
    const float curve = gate * share;
    return {curve * up, Math::multiply_add(curve, 1 - share, share) * up, curve};
  }

  // g * sigmoid(g * (alpha + beta * g^2)): SiLU, gpt-oss's gate, and GELU by tanh.
  static RAGGEDMM_HOST_DEVICE Activated of(Of<Curve::kSigmoid> /*tag*/, const Activation& own, float gate,
                                           float up) {
    const float g = Math::min(gate, own.limit);
    const float square_term = own.beta * g * g;
    const float share = Math::sigmoid(g * (own.alpha + square_term));
    const float share_slope = share * (1 - share) * (own.alpha + 3 * square_term);
    return times_clamped_up(own, g * share, share + g * share_slope, gate > own.limit, up);
  }

  // The exact GELU.
  static RAGGEDMM_HOST_DEVICE Activated of(Of<Curve::kErf> /*tag*/, const Activation& own, float gate,
                                           float up) {
    constexpr float kRootOfHalf = 0.70710678F;
    constexpr float kNormalPeak = 0.39894228F;
    const float g = Math::min(gate, own.limit);
    const float share = 0.5F + 0.5F * Math::erf(g * kRootOfHalf);
    const float share_slope = kNormalPeak * Math::exp(-0.5F * g * g);
    return times_clamped_up(own, g * share, share + g * share_slope, gate > own.limit, up);
  }

  static RAGGEDMM_HOST_DEVICE Activated of(Of<Curve::kReluSquared> /*tag*/, const Activation& /*own*/,
                                           float gate, float up) {
    const float positive = Math::max(gate, 0.0F);
    return {positive * positive * up, 2 * positive * up, positive * positive};
  }

  // The limit applies after the SiLU.
  static RAGGEDMM_HOST_DEVICE Activated of(Of<Curve::kCappedSilu> /*tag*/, const Activation& own, float gate,
                                           float up) {
    const Activated silu = of(Of<Curve::kSilu>{}, own, gate, 1);
    return times_clamped_up(own, Math::min(silu.value, own.limit), silu.by_gate, silu.value > own.limit, up);
  }

  // alpha * tanh(gate / alpha) * sigmoid(gate) * limit * tanh(up / limit)
  static RAGGEDMM_HOST_DEVICE Activated of(Of<Curve::kSitu> /*tag*/, const Activation& own, float gate,
                                           float up) {
    const float share = Math::sigmoid(gate);
    const float gate_tanh = Math::tanh(gate * Math::reciprocal(own.alpha));
    const float up_tanh = Math::tanh(up * Math::reciprocal(own.limit));
    const float curve = own.alpha * gate_tanh * share;
    const float slope = (1 - gate_tanh * gate_tanh) * share + curve * (1 - share);
    const float factor = own.limit == kNoLimit ? up : own.limit * up_tanh;
    return {curve * factor, slope * factor, curve * (1 - up_tanh * up_tanh)};
  }

  // curve * (clamp(up, -limit, limit) + up_offset)
  static RAGGEDMM_HOST_DEVICE Activated times_clamped_up(const Activation& own, float curve, float slope,
                                                         bool is_flat, float up) {
    const float factor = Math::max(Math::min(up, own.limit), -own.limit) + own.up_offset;
    const bool is_up_clamped = up > own.limit || up < -own.limit;
    return {curve * factor, is_flat ? 0 : slope * factor, is_up_clamped ? 0 : curve};
  }
};

template <class Math, Formula kFormula>
RAGGEDMM_HOST_DEVICE Activated activate(const Activation& activation, float gate, float up) {
  return Curves<Math>::of(std::integral_constant<Curve, kFormula.curve>{}, activation, gate,
                          kFormula.is_gated ? up : 1);
}

// The next row whose formula no earlier row has, or the number of rows.
consteval int next_formula_row(int row) {
  while (++row < std::ssize(kActivations)) {
    const Formula own = kActivations[row].defaults.formula;
    bool is_new = true;
    for (int earlier = 0; earlier < row; ++earlier) is_new &= kActivations[earlier].defaults.formula != own;
    if (is_new) break;
  }
  return row;
}

template <int kRow>
struct FormulaOfRow {
  static constexpr Formula value = kActivations[kRow].defaults.formula;
};
inline constexpr int kActivationCount = kActivations.size();

// Calls body(tag), where decltype(tag)::value is the formula. Each one is compiled once.
template <int kRow = 0, class Body>
RAGGEDMM_HOST_DEVICE void with_formula(Formula formula, const Body& body) {
  constexpr int kNext = next_formula_row(kRow);
  constexpr Formula kOwn = FormulaOfRow<kRow>::value;
  if constexpr (kNext < kActivationCount) {
    if (formula != kOwn) return with_formula<kNext>(formula, body);
  }
  body(FormulaOfRow<kRow>{});
}

}  // namespace raggedmm
