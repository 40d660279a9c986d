// The router's steps: from logits to each token's experts and their weights, and the gradient of that.
#pragma once

#include <array>
#include <cstdint>

#include "core/codes.hpp"
#include "core/steps.hpp"
#include "raggedmm/raggedmm.h"

namespace raggedmm {

// In the order of raggedmm_score.
enum class Score : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };
inline constexpr std::array kScoreNames = {"softmax", "sigmoid", "sqrt_softplus"};

// A matrix or a row of any floating-point dtype.
struct Values {
  Matrix matrix;
  DType dtype = DType::kFloat32;
};

struct RouteRule {
  int32_t experts = 0;
  int32_t top_k = 0;
  int32_t groups = 1;
  int32_t top_groups = 1;
  int32_t group_rank = 1;  // at most a group's size
  Score score = Score::kSoftmax;
  bool normalizes = true;
  float scale = 1;

  static constexpr float kAddedToSum = 1e-20F;

  // Math is a back end's exp, log1p and sqrt. For softmax, the logit comes less the token's greatest, and the
  // result is yet to be divided by the token's sum.
  template <class Math>
  [[nodiscard]] RAGGEDMM_HOST_DEVICE float score_of(float logit) const {
    constexpr float kLinearFrom = 20;
    if (score == Score::kSoftmax) return Math::exp(logit);
    if (score == Score::kSigmoid) return sigmoid<Math>(logit);
    return Math::sqrt(logit > kLinearFrom ? logit : Math::log1p(Math::exp(logit)));
  }

  // The score's derivative by its own logit; for softmax, with the token's sum held fixed.
  template <class Math>
  [[nodiscard]] RAGGEDMM_HOST_DEVICE float slope_of(float logit, float own) const {
    if (score == Score::kSoftmax) return own;
    if (score == Score::kSigmoid) return own * sigmoid<Math>(-logit);
    return own == 0 ? 0 : sigmoid<Math>(logit) / (2 * own);
  }

  template <class Math>
  static RAGGEDMM_HOST_DEVICE float sigmoid(float logit) {
    return 1 / (1 + Math::exp(-logit));
  }

  // `sum` is that of the chosen scores.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE float weight_of(float own, float sum) const {
    return (normalizes ? own / (sum + kAddedToSum) : own) * scale;
  }
  // A chosen score's gradient, from its weight's. `dot` is the sum of each chosen score times its weight's.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE float gradient_of(float grad, float sum, float dot) const {
    return weight_of(normalizes ? grad - dot / (sum + kAddedToSum) : grad, sum);
  }
  // The sum of each chosen score times its gradient, which softmax takes from every score's gradient.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE float gradient_through_softmax(float sum, float dot) const {
    if (score != Score::kSoftmax) return 0;
    return weight_of(normalizes ? dot * (kAddedToSum / (sum + kAddedToSum)) : dot, sum);
  }
};

// A value and its index as one number, so that the greater ranks first: NaN, then the higher value, then the
// lower index. It is never zero, or kAboveAll.
class Ranked {
 public:
  static constexpr uint64_t kAboveAll = UINT64_MAX;

  static RAGGEDMM_HOST_DEVICE uint64_t of(float value, uint32_t index) {
    const uint32_t bits = (bits_of(value) & ~kSign) > kInfinity ? kNaN : bits_of(value + 0.0F);
    return uint64_t{(bits & kSign) != 0 ? ~bits : bits | kSign} << 32 | ~index;
  }
  static RAGGEDMM_HOST_DEVICE float value_of(uint64_t ranked) {
    const auto bits = static_cast<uint32_t>(ranked >> 32);
    return float_of((bits & kSign) != 0 ? bits & ~kSign : ~bits);
  }
  static RAGGEDMM_HOST_DEVICE int32_t index_of(uint64_t ranked) { return static_cast<int32_t>(~ranked); }

 private:
  static constexpr uint32_t kSign = 0x8000'0000;
  static constexpr uint32_t kInfinity = 0x7F80'0000;
  static constexpr uint32_t kNaN = 0x7FC0'0000;
};

// A logit is the sum of its parts in order, plus its bias, rounded to the dtype of `kept`.
struct RouteStep {
  static constexpr int kMaxParts = 8;

  RouteRule rule;
  int32_t tokens = 0;
  int32_t parts = 1;
  Values logits;  // its parts are a group stride apart
  Values bias, choice_bias;
  Values kept;  // the logits, if it has data
  // These are dense.
  int32_t* ids = nullptr;
  float* weights = nullptr;
  int32_t* counts = nullptr;        // or null
  int32_t* chunk_counts = nullptr;  // or null: the table of the sort that follows
  // For a shared expert's gate: one more logit for each token, and its sigmoid.
  Matrix gate_logits;
  float* gates = nullptr;
  bool are_counts_clear = false;
  // On a GPU, each of a block's teams has 2^team_bits warps, and routes a token at a time.
  int32_t teams = 1;
  int32_t team_bits = 0;
};

// For a few tokens on Hopper: the router's product and, if one cluster holds all of that, the RouteStep too.
// A block takes one part of the reduction, for some tokens and some warps' worth of experts. The gate takes a
// warp of its own.
struct RouterStep {
  static constexpr int kClusterSize = 8;
  static constexpr int kBlockTokens = 16;
  static constexpr int kWarpExperts = 16;
  static constexpr int kWarps = 16;  // of a block
  static constexpr int kStepDepth = 16;
  static constexpr int kMaxSharedBytes = 224 * 1024;

  RouteStep route;         // whose counts it clears
  Matrix x, router, gate;  // with aligned rows
  DType dtype = DType::kBFloat16;
  int32_t depth = 0;  // of a part
  int32_t blocks = 0;
  int32_t token_bits = 0;  // 2^this blocks share the tokens
  int32_t multiplying_warps = 0;
  bool routes = false;

  // Shared memory has a line for each token and each of the block's experts, padded to spread over the banks.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t lines() const {
    return kBlockTokens + multiplying_warps * kWarpExperts;
  }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t line_bytes() const {
    return 2 * round_up(depth, int{kStepDepth}) + 16;
  }
};

struct RouteGradientStep {
  RouteRule rule;
  int32_t tokens = 0;
  Values logits;
  const int32_t* ids = nullptr;
  Matrix grad_weights;  // FP32
  Values grad_logits;
};

}  // namespace raggedmm
