// Routing: a warp takes a token from its logits to its ids and weights. Every kernel that routes does so
// here, and so a token's bits do not depend on its batch.
#pragma once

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

// Zero without data.
RAGGEDMM_DEVICE float load(const Values& values, int32_t row, int32_t column) {
  if (values.matrix.data == nullptr) return 0;
  const device::Elements<DType::kBFloat16> elements(values.matrix.data, values.dtype);
  const uint32_t bits = elements.load_bits(values.matrix.offset(0, row, column));
  return values.dtype == DType::kFloat16 ? isa::widen<DType::kFloat16>(bits) : elements.widen(bits);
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

class TokenRouter {
 public:
  // `memory` has routing_bytes(), and starts with the block's counts.
  RAGGEDMM_DEVICE TokenRouter(const RouteStep& step, uint8_t* memory)
      : step_(step), rule_(step.rule), counts_(reinterpret_cast<int32_t*>(memory)) {
    ranked_ =
        reinterpret_cast<uint64_t*>(memory + routing_bytes(rule_, isa::thread_index() / isa::kWarpSize));
    ranked_groups_ = ranked_ + rule_.experts;
    scores_ = reinterpret_cast<float*>(ranked_groups_ + rule_.groups);
  }

  RAGGEDMM_DEVICE void route(int32_t token) {
    const float gate = step_.gates != nullptr ? sum_of_parts(step_.gate_logits, token, 0) : 0;
    step_.parts == 1 ? load_logits<1>(token) : load_logits<kMaxParts>(token);
    uint64_t best = find_scores();
    if (rule_.top_groups < rule_.groups) best = drop_worse_groups();
    choose(token, keep_candidates(best));
    if (step_.gates != nullptr && lane() == 0)
      step_.gates[token] = RouteRule::sigmoid<ScoreMath>(rounded(gate, step_.kept.dtype));
  }

 private:
  static constexpr int kLanes = isa::kWarpSize;
  static constexpr int kMaxParts = RouterStep::kBlocks;
  static constexpr int kInFlight = 4;  // experts of a lane

  static RAGGEDMM_DEVICE int lane() { return isa::lane_index(); }

  [[nodiscard]] RAGGEDMM_DEVICE float sum_of_parts(const Matrix& logits, int32_t token,
                                                   int32_t expert) const {
    const float* first = static_cast<const float*>(logits.data) + logits.offset(0, token, expert);
    float parts[kMaxParts];
#pragma unroll
    for (int part = 0; part < kMaxParts; ++part)
      parts[part] = part < step_.parts ? first[part * logits.group_stride] : 0;
    float sum = parts[0];
#pragma unroll
    for (int part = 1; part < kMaxParts; ++part) sum += parts[part];
    return sum;
  }

  // Leaves them in `scores_`, and each expert's choice bias in `ranked_`.
  template <int kParts>
  RAGGEDMM_DEVICE void load_logits(int32_t token) const {
    for (int32_t first = lane(); first < rule_.experts; first += kInFlight * kLanes) {
      float logits[kInFlight];
      float biases[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int32_t expert = std::min(first + i * kLanes, rule_.experts - 1);
        logits[i] = kParts == 1 ? load(step_.logits, token, expert)
                                : sum_of_parts(step_.logits.matrix, token, expert);
        logits[i] += load(step_.bias, 0, expert);
        biases[i] = load(step_.choice_bias, 0, expert);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int32_t expert = first + i * kLanes;
        if (expert >= rule_.experts) break;
        scores_[expert] = rounded(logits[i], step_.kept.dtype);
        ranked_[expert] = bits_of(biases[i]);
        if (step_.kept.matrix.data != nullptr) store(step_.kept, token, expert, logits[i]);
      }
    }
  }

  template <class Visitor>
  RAGGEDMM_DEVICE void for_own_experts(const Visitor& visit) const {
#pragma unroll 4
    for (int32_t expert = lane(); expert < rule_.experts; expert += kLanes) visit(expert);
  }

  // Returns the best of the lane's own experts, or zero.
  [[nodiscard]] RAGGEDMM_DEVICE uint64_t find_scores() const {
    uint64_t best = 0;
    const auto rank = [&](int32_t expert, float score) {
      scores_[expert] = score;
      ranked_[expert] = Ranked::of(score + float_of(static_cast<uint32_t>(ranked_[expert])), expert);
      best = std::max(best, ranked_[expert]);
    };
    if (rule_.score != Score::kSoftmax) {
      for_own_experts([&](int32_t expert) { rank(expert, rule_.score_of<ScoreMath>(scores_[expert])); });
      return best;
    }
    float largest = -kNoLimit;
    for_own_experts([&](int32_t expert) { largest = isa::max_or_nan(largest, scores_[expert]); });
    largest = device::largest_over_lanes<kLanes>(largest);
    float sum = 0;
    for_own_experts(
        [&](int32_t expert) { sum += scores_[expert] = ScoreMath::exp(scores_[expert] - largest); });
    const float share = 1 / device::sum_over_lanes<kLanes>(sum);
    for_own_experts([&](int32_t expert) { rank(expert, scores_[expert] * share); });
    return best;
  }

  // Their experts become zero. Returns the best of the lane's own that are left.
  [[nodiscard]] RAGGEDMM_DEVICE uint64_t drop_worse_groups() const {
    const int32_t size = rule_.experts / rule_.groups;
    isa::sync_warp();
    rank_groups(size);
    isa::sync_warp();
    uint64_t last_kept = 0;
    for (int32_t group = lane(); group < rule_.groups; group += kLanes) {
      if (count_above(ranked_groups_, rule_.groups, ranked_groups_[group]) == rule_.top_groups - 1)
        last_kept = ranked_groups_[group];
    }
    last_kept = isa::shuffle(last_kept, isa::lowest_set_bit(isa::ballot(last_kept != 0)));
    uint64_t best = 0;
    for_own_experts([&](int32_t expert) {
      if (ranked_groups_[static_cast<uint32_t>(expert) / size] < last_kept) ranked_[expert] = 0;
      best = std::max(best, ranked_[expert]);
    });
    return best;
  }

  // Neighbouring lanes share a group, and take its best members one after another.
  RAGGEDMM_DEVICE void rank_groups(int32_t size) const {
    int width = kLanes;
    while (width > 1 && width * rule_.groups > kLanes) width /= 2;
    for (int32_t first = 0; first < rule_.groups; first += kLanes / width) {
      const int32_t group = std::min(first + lane() / width, rule_.groups - 1);
      float sum = 0;
      uint64_t last = UINT64_MAX;
      for (int32_t taken = 0; taken < rule_.group_rank; ++taken) {
        uint64_t best = 0;
#pragma unroll 4
        for (int32_t member = lane() % width; member < size; member += width) {
          const uint64_t own = ranked_[group * size + member];
          if (own > best && (taken == 0 || own < last)) best = own;
        }
        for (int distance = 1; distance < width; distance *= 2)
          best = std::max(best, isa::shuffle(best, lane() ^ distance));
        sum += Ranked::value_of(last = best);
      }
      if (lane() == (group - first) * width) ranked_groups_[group] = Ranked::of(sum, group);
    }
  }

  static RAGGEDMM_DEVICE int32_t count_above(const uint64_t* all, int32_t count, uint64_t own) {
    int32_t above = 0;
#pragma unroll 8
    for (int32_t i = 0; i < count; ++i) above += all[i] > own ? 1 : 0;
    return above;
  }

  // No expert is chosen that ranks below the best of top_k lanes. Moves the others to the front, and counts
  // them.
  [[nodiscard]] RAGGEDMM_DEVICE int32_t keep_candidates(uint64_t best) const {
    int32_t above = 0;
#pragma unroll
    for (int other = 0; other < kLanes; ++other) above += isa::shuffle(best, other) > best ? 1 : 0;
    const uint32_t last_lane = isa::ballot(above == rule_.top_k - 1 && best != 0);
    const uint64_t least = last_lane == 0 ? 1 : isa::shuffle(best, isa::lowest_set_bit(last_lane));
    int32_t count = 0;
    for (int32_t first = 0; first < rule_.experts; first += kLanes) {
      const uint64_t own = first + lane() < rule_.experts ? ranked_[first + lane()] : 0;
      const uint32_t kept = isa::ballot(own >= least);
      if (own >= least) ranked_[count + isa::count_set_bits(kept & ((1U << lane()) - 1))] = own;
      count += isa::count_set_bits(kept);
    }
    isa::sync_warp();
    return count;
  }

  RAGGEDMM_DEVICE void choose(int32_t token, int32_t candidates) const {
    const auto for_own_chosen = [&](const auto& visit) {
      for (int32_t i = lane(); i < candidates; i += kLanes) {
        const int32_t slot = count_above(ranked_, candidates, ranked_[i]);
        if (slot < rule_.top_k) visit(int64_t{token} * rule_.top_k + slot, Ranked::index_of(ranked_[i]));
      }
    };
    float sum = 0;
    for_own_chosen([&](int64_t pair, int32_t expert) {
      step_.ids[pair] = expert;
      isa::atomic_increment(&counts_[expert]);
      sum += scores_[expert];
    });
    sum = device::sum_over_lanes<kLanes>(sum);
    for_own_chosen(
        [&](int64_t pair, int32_t expert) { step_.weights[pair] = rule_.weight_of(scores_[expert], sum); });
    isa::sync_warp();
  }

  const RouteStep& step_;
  const RouteRule& rule_;
  int32_t* counts_;
  uint64_t* ranked_;
  uint64_t* ranked_groups_;
  float* scores_;
};

// For a whole block, of which `warps` route. Returns its counts.
RAGGEDMM_DEVICE const int32_t* route_tokens(const RouteStep& step, uint8_t* memory, int warps, int32_t begin,
                                            int32_t end) {
  auto* counts = reinterpret_cast<int32_t*>(memory);
  for (int32_t expert = isa::thread_index(); expert < step.rule.experts; expert += isa::block_size())
    counts[expert] = 0;
  isa::sync_block();
  if (const int warp = isa::thread_index() / isa::kWarpSize; warp < warps) {
    TokenRouter router(step, memory);
    for (int32_t token = begin + warp; token < end; token += warps) router.route(token);
  }
  isa::sync_block();
  return counts;
}

}  // namespace raggedmm::moe
