// Routing any number of tokens, and the gradient of that.
#include "kernels/moe/route.cuh"

namespace raggedmm::moe {
namespace {

__global__ void __launch_bounds__(kThreads)
    clear_counts(const __grid_constant__ isa::KernelParameter<RouteStep> step) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  for (int32_t expert = isa::thread_index(); expert < step.rule.experts; expert += kThreads)
    step.counts[expert] = 0;
}

// A block takes the tokens that the same block of a sort would, and so can count for it.
__global__ void __launch_bounds__(kSortThreads, 1)
    route(const __grid_constant__ isa::KernelParameter<RouteStep> step) {
  route_chunk(step, &isa::shared_storage<uint8_t>(), [] {
    isa::sync_block();
    isa::wait_for_previous_kernel();
    isa::let_next_kernel_launch();
  });
}

RAGGEDMM_DEVICE void differentiate(const RouteGradientStep& step, int32_t token) {
  constexpr int kLanes = isa::kWarpSize;
  const RouteRule& rule = step.rule;
  const auto logit = [&](int32_t expert) { return load(step.logits, token, expert); };
  const auto for_own_experts = [&](const auto& visit) {
    for (int32_t expert = isa::lane_index(); expert < rule.experts; expert += kLanes) visit(expert);
  };
  const bool is_softmax = rule.score == Score::kSoftmax;
  float largest = 0;
  float share = 1;
  if (is_softmax) {
    largest = -kNoLimit;
    for_own_experts([&](int32_t expert) { largest = isa::max_or_nan(largest, logit(expert)); });
    largest = device::largest_over_lanes<kLanes>(largest);
    float sum = 0;
    for_own_experts([&](int32_t expert) { sum += ScoreMath::exp(logit(expert) - largest); });
    share = 1 / device::sum_over_lanes<kLanes>(sum);
  }
  const auto score = [&](int32_t expert) {
    return rule.score_of<ScoreMath>(logit(expert) - largest) * share;
  };
  const auto for_own_chosen = [&](const auto& visit) {
    for (int32_t slot = isa::lane_index(); slot < rule.top_k; slot += kLanes) {
      const int32_t expert = step.ids[int64_t{token} * rule.top_k + slot];
      if (expert >= 0 && expert < rule.experts)
        visit(expert, score(expert), load({step.grad_weights}, token, slot));
    }
  };

  float sum = 0;
  float dot = 0;
  for_own_chosen([&](int32_t /*expert*/, float own, float grad) { sum += own, dot += own * grad; });
  sum = device::sum_over_lanes<kLanes>(sum);
  dot = device::sum_over_lanes<kLanes>(dot);
  const float through_sum = rule.gradient_through_softmax(sum, dot);
  for_own_experts([&](int32_t expert) {
    store(step.grad_logits, token, expert, is_softmax ? -through_sum * score(expert) : 0);
  });
  isa::sync_warp();
  for_own_chosen([&](int32_t expert, float own, float grad) {
    store(step.grad_logits, token, expert,
          (rule.gradient_of(grad, sum, dot) - through_sum) * rule.slope_of<ScoreMath>(logit(expert), own));
  });
}

__global__ void __launch_bounds__(kThreads)
    route_gradient(const __grid_constant__ isa::KernelParameter<RouteGradientStep> step) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  device::for_each_item(step.tokens, 1, [&](int32_t token, int32_t /*item*/) { differentiate(step, token); });
}

}  // namespace

const void* clear_counts_kernel() { return reinterpret_cast<const void*>(&clear_counts); }
const void* route_kernel() { return reinterpret_cast<const void*>(&route); }
const void* route_gradient_kernel() { return reinterpret_cast<const void*>(&route_gradient); }

}  // namespace raggedmm::moe
