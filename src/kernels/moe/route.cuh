// Routing: a team of warps takes a token from its logits to its ids and weights. Every kernel that routes
// does so here, and no bit depends on the team's size.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/device/scan.cuh"
#include "kernels/isa/memory.cuh"
#include "kernels/moe/pairs.cuh"

namespace raggedmm::moe {

// A choice turns on the last bits, so these are the accurate ones.
struct ScoreMath {
  static RAGGEDMM_DEVICE float exp(float x) { return isa::exp(x); }
  static RAGGEDMM_DEVICE float log1p(float x) { return isa::log1p(x); }
  static RAGGEDMM_DEVICE float sqrt(float x) { return isa::sqrt(x); }
};

// Zero without data. Loading and widening are apart, so that several loads can be in flight.
RAGGEDMM_DEVICE uint32_t load_bits(const Values& values, int32_t row, int32_t column) {
  const device::Elements<DType::kBFloat16> elements(values.matrix.data, values.dtype);
  return values.matrix.data == nullptr ? 0 : elements.load_bits(values.matrix.offset(0, row, column));
}

RAGGEDMM_DEVICE float widen(uint32_t bits, DType dtype) {
  if (dtype == DType::kFloat32) return float_of(bits);
  return dtype == DType::kFloat16 ? isa::widen<DType::kFloat16>(bits) : isa::widen<DType::kBFloat16>(bits);
}

RAGGEDMM_DEVICE float load(const Values& values, int32_t row, int32_t column) {
  return widen(load_bits(values, row, column), values.dtype);
}

RAGGEDMM_DEVICE float rounded(float value, DType dtype) {
  if (dtype == DType::kFloat32) return value;
  return dtype == DType::kFloat16 ? isa::widen<DType::kFloat16>(isa::round_pair<DType::kFloat16>(value, 0))
                                  : isa::widen<DType::kBFloat16>(isa::round_pair<DType::kBFloat16>(value, 0));
}

RAGGEDMM_DEVICE void store(const Values& values, int32_t row, int32_t column, float value) {
  const int64_t offset = values.matrix.offset(0, row, column);
  values.dtype == DType::kFloat16
      ? device::Elements<DType::kFloat16>(values.matrix.data, values.dtype).store(offset, value)
      : device::Elements<DType::kBFloat16>(values.matrix.data, values.dtype).store(offset, value);
}

// Warps that work on one token. Their maxima and sums are of integers, and so the same in any order.
class Team {
 public:
  struct Messages {
    uint64_t best_of_run[isa::kWarpSize];
    uint32_t maxima[isa::kWarpSize];
    int32_t halves_of_sums[2][isa::kWarpSize];
  };
  static_assert(sizeof(Messages) == kTeamMessageBytes);

  explicit RAGGEDMM_DEVICE Team(int bits)
      : number(isa::thread_index() / isa::kWarpSize >> bits),
        warps(1 << bits),
        warp(isa::thread_index() / isa::kWarpSize & (warps - 1)) {}

  RAGGEDMM_DEVICE void sync() const {
    warps == 1 ? isa::sync_warp() : isa::sync_team(number, warps * isa::kWarpSize);
  }

  // A thread has the same items in every call.
  template <class Visitor>
  RAGGEDMM_DEVICE void share_out(int32_t count, const Visitor& visit) const {
#pragma unroll 1
    for (int32_t i = warp * isa::kWarpSize + isa::lane_index(); i < count; i += warps * isa::kWarpSize)
      visit(i);
  }

  [[nodiscard]] RAGGEDMM_DEVICE uint32_t largest(uint32_t own, Messages& messages) const {
    messages.maxima[warp] = isa::largest_in_warp(own);
    sync();
    return isa::largest_in_warp(messages.maxima[isa::lane_index() & (warps - 1)]);
  }

  // The sum must be under 2^47.
  [[nodiscard]] RAGGEDMM_DEVICE uint64_t sum(uint64_t own, Messages& messages) const {
    auto& [low, high] = messages.halves_of_sums;
    low[warp] = isa::sum_over_warp(static_cast<uint16_t>(own));
    high[warp] = isa::sum_over_warp(static_cast<int32_t>(own >> 16));
    sync();
    const auto total = [&](const int32_t* of_warp) {
      return static_cast<uint64_t>(
          isa::sum_over_warp(isa::lane_index() < warps ? of_warp[isa::lane_index()] : 0));
    };
    return (total(high) << 16) + total(low);
  }

  int number, warps, warp;
};

// At decode, the block waits for this chain of instructions. So the team takes a thread for each expert if it
// can.
class TokenRouter {
 public:
  // `memory` has routing_bytes(), and starts with the block's counts.
  RAGGEDMM_DEVICE TokenRouter(const RouteStep& step, const Team& team, uint8_t* memory)
      : step_(step),
        rule_(step.rule),
        team_(team),
        counts_(reinterpret_cast<int32_t*>(memory)),
        messages_(reinterpret_cast<Team::Messages*>(memory + routing_bytes(rule_, team.number))),
        ranked_(reinterpret_cast<uint64_t*>(messages_ + 1)),
        scores_(reinterpret_cast<float*>(ranked_ + rule_.experts)),
        ranked_groups_(reinterpret_cast<uint64_t*>(scores_ + round_up(rule_.experts, 2))),
        run_(rule_.experts <= kLanes * kLanes ? kLanes : kLongRun),
        group_size_(rule_.top_groups < rule_.groups ? rule_.experts / rule_.groups : 0) {}

  RAGGEDMM_DEVICE void route(int32_t token) const {
    load_logits(token);
    rank_experts(rule_.score == Score::kSoftmax ? take_exponentials() : 0);
    team_.sync();
    if (group_size_ > 0) {
      rank_groups();
      team_.sync();
    }
    find_best_of_runs();
    team_.sync();
    if (team_.warp == 0) choose(token);
    if (team_.warp == team_.warps - 1 && lane() == 0 && step_.gates != nullptr)
      step_.gates[token] =
          RouteRule::sigmoid<ScoreMath>(rounded(sum_of_parts(step_.gate_logits, token, 0), step_.kept.dtype));
    team_.sync();
  }

 private:
  static constexpr int kLanes = isa::kWarpSize;
  static constexpr int kLongRun = RAGGEDMM_MAX_ROUTED_EXPERTS / kLanes;

  static RAGGEDMM_DEVICE int lane() { return isa::lane_index(); }

  [[nodiscard]] RAGGEDMM_DEVICE float sum_of_parts(const Matrix& logits, int32_t token,
                                                   int32_t expert) const {
    const float* next = static_cast<const float*>(logits.data) + logits.offset(0, token, expert);
    float parts[RouteStep::kMaxParts];
#pragma unroll
    for (int part = 0; part < RouteStep::kMaxParts; ++part, next += logits.group_stride)
      parts[part] = part < step_.parts ? *next : 0;
    float sum = parts[0];
#pragma unroll
    for (int part = 1; part < RouteStep::kMaxParts; ++part) sum += parts[part];
    return sum;
  }

  // Leaves them in `scores_`, and each expert's choice bias in `ranked_`.
  RAGGEDMM_DEVICE void load_logits(int32_t token) const {
    team_.share_out(rule_.experts, [&](int32_t expert) {
      const uint32_t bias = load_bits(step_.bias, 0, expert);
      const uint32_t choice_bias = load_bits(step_.choice_bias, 0, expert);
      float logit = step_.parts == 1 ? load(step_.logits, token, expert)
                                     : sum_of_parts(step_.logits.matrix, token, expert);
      logit += widen(bias, step_.bias.dtype);
      scores_[expert] = rounded(logit, step_.kept.dtype);
      ranked_[expert] = choice_bias;
      if (step_.kept.matrix.data != nullptr) store(step_.kept, token, expert, logit);
    });
  }

  // For softmax. Returns one over their sum, which is at least one, and is taken in steps of 2^-31.
  [[nodiscard]] RAGGEDMM_DEVICE float take_exponentials() const {
    constexpr float kSteps = 0x1p31F;
    uint32_t key = 0;
    team_.share_out(rule_.experts, [&](int32_t expert) {
      key = std::max<uint32_t>(key, Ranked::of(scores_[expert], 0) >> 32);
    });
    const float largest = Ranked::value_of(uint64_t{team_.largest(key, *messages_)} << 32);
    if (!std::isfinite(largest)) return float_of(kFloatNaN);
    uint64_t sum = 0;
    team_.share_out(rule_.experts, [&](int32_t expert) {
      scores_[expert] = ScoreMath::exp(scores_[expert] - largest);
      sum += static_cast<uint32_t>(std::rint(scores_[expert] * kSteps));
    });
    return kSteps / static_cast<float>(team_.sum(sum, *messages_));
  }

  RAGGEDMM_DEVICE void rank_experts(float softmax_share) const {
    team_.share_out(rule_.experts, [&](int32_t expert) {
      float& score = scores_[expert];
      score = rule_.score == Score::kSoftmax ? score * softmax_share : rule_.score_of<ScoreMath>(score);
      ranked_[expert] =
          Ranked::of(score + widen(static_cast<uint32_t>(ranked_[expert]), step_.choice_bias.dtype), expert);
    });
  }

  static RAGGEDMM_DEVICE uint64_t best_in_warp(uint64_t own) {
    const uint32_t high = isa::largest_in_warp(own >> 32);
    return uint64_t{high} << 32 | isa::largest_in_warp(own >> 32 == high ? static_cast<uint32_t>(own) : 0);
  }

  // Among the lane's share of `count` experts from `first`. Zero if there is none.
  [[nodiscard]] RAGGEDMM_DEVICE uint64_t best_below(uint64_t limit, int32_t first, int32_t count) const {
    const int32_t end = std::min(first + count, rule_.experts);
    const auto at = [&](int32_t expert) {
      const uint64_t own = ranked_[std::min(expert, end - 1)];
      return own < limit ? own : 0;
    };
    uint64_t best = at(first + lane());
#pragma unroll 1
    for (int32_t later = kLanes; later < count; later += kLanes)
      best = std::max(best, at(first + later + lane()));
    return best;
  }

  RAGGEDMM_DEVICE void rank_groups() const {
#pragma unroll 1
    for (int32_t group = team_.warp; group < rule_.groups; group += team_.warps) {
      float sum = 0;
      uint64_t last = Ranked::kAboveAll;
#pragma unroll 1
      for (int32_t taken = 0; taken < rule_.group_rank; ++taken) {
        last = best_in_warp(best_below(last, group * group_size_, group_size_));
        sum += Ranked::value_of(last);
      }
      ranked_groups_[group] = Ranked::of(sum, group);
    }
  }

  [[nodiscard]] RAGGEDMM_DEVICE bool is_in_chosen_group(uint32_t expert) const {
    const uint64_t own = ranked_groups_[expert / group_size_];
    int32_t above = 0;
#pragma unroll 4
    for (int32_t group = 0; group < rule_.groups; ++group) above += ranked_groups_[group] > own ? 1 : 0;
    return above < rule_.top_groups;
  }

  // The experts make up to 32 runs. Those outside the chosen groups become zero.
  RAGGEDMM_DEVICE void find_best_of_runs() const {
#pragma unroll 1
    for (int32_t run = team_.warp; run * run_ < rule_.experts; run += team_.warps) {
      uint64_t best = 0;
#pragma unroll 1
      for (int32_t expert = run * run_ + lane(); expert < std::min((run + 1) * run_, rule_.experts);
           expert += kLanes) {
        if (group_size_ > 0 && !is_in_chosen_group(expert)) ranked_[expert] = 0;
        best = std::max(best, ranked_[expert]);
      }
      messages_->best_of_run[run] = best_in_warp(best);
    }
  }

  // Each lane has the best that is left of one run. A round's two maxima do not wait for each other.
  template <int kRun>
  RAGGEDMM_DEVICE void list_best(int32_t* chosen) const {
    uint64_t own = lane() * kRun < rule_.experts ? messages_->best_of_run[lane()] : 0;
    uint64_t best = best_in_warp(own);
#pragma unroll 2
    for (int32_t slot = 0; slot < rule_.top_k; ++slot) {
      chosen[slot] = Ranked::index_of(best);
      const uint64_t in_same_run = best_below(best, Ranked::index_of(best) & -kRun, kRun);
      const bool was_taken = own == best;
      best = best_in_warp(std::max(in_same_run, was_taken ? 0 : own));
      const uint64_t next_in_run = best_in_warp(in_same_run);
      if (was_taken) own = next_in_run;
    }
  }

  RAGGEDMM_DEVICE void choose(int32_t token) const {
    auto* chosen = reinterpret_cast<int32_t*>(ranked_groups_);
    run_ == kLanes ? list_best<kLanes>(chosen) : list_best<kLongRun>(chosen);
    isa::sync_warp();
    float sum = 0;
#pragma unroll 1
    for (int32_t slot = lane(); slot < rule_.top_k; slot += kLanes) sum += scores_[chosen[slot]];
    sum = device::sum_over_lanes<kLanes>(sum);
#pragma unroll 1
    for (int32_t slot = lane(); slot < rule_.top_k; slot += kLanes) {
      const int64_t pair = int64_t{token} * rule_.top_k + slot;
      step_.ids[pair] = chosen[slot];
      step_.weights[pair] = rule_.weight_of(scores_[chosen[slot]], sum);
      isa::atomic_increment(&counts_[chosen[slot]]);
    }
  }

  const RouteStep& step_;
  const RouteRule& rule_;
  const Team& team_;
  int32_t* counts_;
  Team::Messages* messages_;
  uint64_t* ranked_;
  float* scores_;
  uint64_t* ranked_groups_;
  int32_t run_;         // a power of two
  int32_t group_size_;  // zero if every group is chosen
};

// For a whole block, with its own chunk of the tokens. It routes them once `wait`, which must hold a barrier,
// has returned.
template <class Wait>
RAGGEDMM_DEVICE void route_chunk(const RouteStep& step, uint8_t* memory, const Wait& wait) {
  const auto for_own_experts = [&](const auto& visit) {
#pragma unroll 1
    for (int32_t expert = isa::thread_index(); expert < step.rule.experts; expert += isa::block_size())
      visit(expert);
  };
  auto* counts = reinterpret_cast<int32_t*>(memory);
  for_own_experts([&](int32_t expert) { counts[expert] = 0; });
  const Span tokens = own_chunk(step.tokens, 1);
  const Team team(step.team_bits);
  const TokenRouter router(step, team, memory);
  wait();
#pragma unroll 1
  for (int32_t token = tokens.begin + team.number; team.number < step.teams && token < tokens.end;
       token += step.teams)
    router.route(token);
  if (step.counts == nullptr && step.chunk_counts == nullptr) return;

  isa::sync_block();
  const auto in_table = [&](int32_t expert) -> int32_t& {
    return step.chunk_counts[expert * SortStep::kMaxChunks + isa::block_index()];
  };
  if (step.chunk_counts != nullptr && isa::thread_index() == 0)
    in_table(step.rule.experts) = 0;  // none is skipped
  for_own_experts([&](int32_t expert) {
    if (step.chunk_counts != nullptr) in_table(expert) = counts[expert];
    if (step.counts == nullptr) return;
    if (isa::block_count() == 1) {
      step.counts[expert] = counts[expert];
    } else if (counts[expert] > 0) {
      isa::atomic_add(&step.counts[expert], counts[expert]);
    }
  });
}

}  // namespace raggedmm::moe
