// The experts' activations and their derivatives. Every path of every back end computes them with this code.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/host_device.hpp"

namespace raggedmm {

enum class Curve : int32_t {
  kSilu,         // SwiGLU with no limit, which is worth a shorter path
  kSigmoid,      // g * sigmoid(g * (alpha + beta * g^2)): clamped SiLU, gpt-oss's gate, and GELU by tanh
  kErf,          // the exact GELU
  kReluSquared,  // the one that has no gate
};

// curve(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
struct Activation {
  Curve curve = Curve::kSilu;
  float alpha = 1;
  float beta = 0;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool is_gated() const { return curve != Curve::kReluSquared; }
};

// A forward pass uses only the value, and the compiler drops the rest.
struct Activated {
  float value;
  float by_gate;
  float by_up;
};

// Math is a back end's sigmoid, erf, exp, multiply_add, min and max. The last two must pass a NaN on.
template <class Math, Curve kCurve>
RAGGEDMM_HOST_DEVICE Activated activate(const Activation& activation, float gate, float up) {
  if constexpr (kCurve == Curve::kReluSquared) {
    const float positive = Math::max(gate, 0.0F);
    return {positive * positive, 2 * positive, 0};
  } else if constexpr (kCurve == Curve::kSilu) {
    const float share = Math::sigmoid(gate);
    const float curve = gate * share;
    return {curve * up, Math::multiply_add(curve, 1 - share, share) * up, curve};
  } else {
    const float g = Math::min(gate, activation.limit);
    const float u = Math::max(Math::min(up, activation.limit), -activation.limit);
    float share = 0;  // curve(g) / g
    float share_slope = 0;
    if constexpr (kCurve == Curve::kSigmoid) {
      const float square_term = activation.beta * g * g;
      share = Math::sigmoid(g * (activation.alpha + square_term));
      share_slope = share * (1 - share) * (activation.alpha + 3 * square_term);
    } else {
      constexpr float kRootOfHalf = 0.70710678F;
      constexpr float kNormalPeak = 0.39894228F;
      share = 0.5F + 0.5F * Math::erf(g * kRootOfHalf);
      share_slope = kNormalPeak * Math::exp(-0.5F * g * g);
    }
    const float factor = u + activation.up_offset;
    const float curve = g * share;
    const bool is_up_clamped = up > activation.limit || up < -activation.limit;
    return {curve * factor, gate > activation.limit ? 0 : (share + g * share_slope) * factor,
            is_up_clamped ? 0 : curve};
  }
}

// Calls body(std::integral_constant<Curve, curve>).
template <class Body>
RAGGEDMM_HOST_DEVICE void with_curve(Curve curve, const Body& body) {
  if (curve == Curve::kSilu) {
    body(std::integral_constant<Curve, Curve::kSilu>{});
  } else if (curve == Curve::kSigmoid) {
    body(std::integral_constant<Curve, Curve::kSigmoid>{});
  } else if (curve == Curve::kErf) {
    body(std::integral_constant<Curve, Curve::kErf>{});
  } else {
    body(std::integral_constant<Curve, Curve::kReluSquared>{});
  }
}

}  // namespace raggedmm
