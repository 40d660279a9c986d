// The router's steps.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <span>

#include "backends/cpu/elements.hpp"
#include "backends/cpu/steps.hpp"
#include "backends/cpu/threads.hpp"
#include "core/failure.hpp"

namespace raggedmm::cpu {
namespace {

struct Math {
  static float exp(float x) { return std::exp(x); }
  static float log1p(float x) { return std::log1p(x); }
  static float sqrt(float x) { return std::sqrt(x); }
};

// Zero without data.
float sum_of_parts(const Values& values, int32_t parts, int32_t row, int32_t column) {
  float sum = 0;
  for (int32_t part = 0; part < parts && values.matrix.data != nullptr; ++part)
    sum += load(values.matrix.data, values.dtype, values.matrix.offset(part, row, column));
  return sum;
}

float at(const Values& values, int32_t row, int32_t column) { return sum_of_parts(values, 1, row, column); }

void set(const Values& values, int32_t row, int32_t column, float value) {
  if (values.matrix.data != nullptr)
    store(values.matrix.data, values.dtype, values.matrix.offset(0, row, column), value);
}

// A token's values, on the stack: an exception must not leave a parallel loop.
template <class Value>
using OfEachExpert = std::array<Value, RAGGEDMM_MAX_ROUTED_EXPERTS>;

void turn_into_scores(const RouteRule& rule, std::span<float> logits) {
  const bool is_softmax = rule.score == Score::kSoftmax;
  const float largest = is_softmax ? std::ranges::max(logits) : 0;
  double sum = 0;
  for (float& own : logits) sum += own = rule.score_of<Math>(own - largest);
  if (!is_softmax) return;
  for (float& own : logits) own /= static_cast<float>(sum);
}

void put_best_first(std::span<uint64_t> ranked, int32_t count) {
  std::ranges::partial_sort(ranked, ranked.begin() + count, std::greater());
}

void drop_worse_groups(const RouteRule& rule, std::span<uint64_t> ranked) {
  const size_t size = rule.experts / rule.groups;
  const auto members_of = [&](int32_t group) { return ranked.subspan(group * size, size); };
  OfEachExpert<uint64_t> groups;
  for (int32_t group = 0; group < rule.groups; ++group) {
    put_best_first(members_of(group), rule.group_rank);
    float sum = 0;
    for (const uint64_t member : members_of(group).first(rule.group_rank)) sum += Ranked::value_of(member);
    groups[group] = Ranked::of(sum, group);
  }
  put_best_first(std::span(groups).first(rule.groups), rule.top_groups);
  for (int32_t i = rule.top_groups; i < rule.groups; ++i)
    std::ranges::fill(members_of(Ranked::index_of(groups[i])), 0);
}

void route_token(const RouteStep& step, int32_t token) {
  const RouteRule& rule = step.rule;
  OfEachExpert<float> scores;
  for (int32_t expert = 0; expert < rule.experts; ++expert) {
    scores[expert] = rounded(sum_of_parts(step.logits, step.parts, token, expert) + at(step.bias, 0, expert),
                             step.kept.dtype);
    set(step.kept, token, expert, scores[expert]);
  }
  turn_into_scores(rule, std::span(scores).first(rule.experts));

  OfEachExpert<uint64_t> all;
  const std::span ranked = std::span(all).first(rule.experts);
  for (int32_t expert = 0; expert < rule.experts; ++expert)
    ranked[expert] = Ranked::of(scores[expert] + at(step.choice_bias, 0, expert), expert);
  drop_worse_groups(rule, ranked);
  put_best_first(ranked, rule.top_k);

  float sum = 0;
  for (const uint64_t chosen : ranked.first(rule.top_k)) sum += scores[Ranked::index_of(chosen)];
  for (int64_t pair = int64_t{token} * rule.top_k; const uint64_t chosen : ranked.first(rule.top_k)) {
    step.ids[pair] = Ranked::index_of(chosen);
    step.weights[pair++] = rule.weight_of(scores[Ranked::index_of(chosen)], sum);
  }
  if (step.gates != nullptr)
    step.gates[token] = RouteRule::sigmoid<Math>(
        rounded(sum_of_parts({step.gate_logits}, step.parts, token, 0), step.kept.dtype));
}

void differentiate(const RouteGradientStep& step, int32_t token) {
  const RouteRule& rule = step.rule;
  OfEachExpert<float> scores;
  for (int32_t expert = 0; expert < rule.experts; ++expert) scores[expert] = at(step.logits, token, expert);
  turn_into_scores(rule, std::span(scores).first(rule.experts));
  const auto for_each_chosen = [&](const auto& visit) {
    for (int32_t slot = 0; slot < rule.top_k; ++slot) {
      const int32_t expert = step.ids[int64_t{token} * rule.top_k + slot];
      if (expert >= 0 && expert < rule.experts) visit(expert, at({step.grad_weights}, token, slot));
    }
  };

  float sum = 0;
  float dot = 0;
  for_each_chosen([&](int32_t expert, float grad) { sum += scores[expert], dot += scores[expert] * grad; });
  const float through_sum = rule.gradient_through_softmax(sum, dot);
  for (int32_t expert = 0; expert < rule.experts; ++expert)
    set(step.grad_logits, token, expert, rule.score == Score::kSoftmax ? -through_sum * scores[expert] : 0);
  for_each_chosen([&](int32_t expert, float grad) {
    const float slope = rule.slope_of<Math>(at(step.logits, token, expert), scores[expert]);
    set(step.grad_logits, token, expert, (rule.gradient_of(grad, sum, dot) - through_sum) * slope);
  });
}

}  // namespace

void compute(const RouteStep& step) {
  for_each_index(step.tokens, step.rule.experts, [&](int32_t token) { route_token(step, token); });
  if (step.counts == nullptr) return;
  std::fill_n(step.counts, step.rule.experts, 0);
  for (const int32_t expert : std::span(step.ids, static_cast<size_t>(step.tokens) * step.rule.top_k))
    ++step.counts[expert];
}

void compute(const RouterStep& /*step*/) {
  fail(RAGGEDMM_RUNTIME_ERROR, "only a GPU fuses the router, so this is a bug");
}

void compute(const RouteGradientStep& step) {
  for_each_index(step.tokens, step.rule.experts, [&](int32_t token) { differentiate(step, token); });
}

}  // namespace raggedmm::cpu
