#include "backends/cpu/steps.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "backends/cpu/elements.hpp"
#include "backends/cpu/threads.hpp"
#include "core/schedule.hpp"

namespace raggedmm::cpu {
namespace {

float weight_of(const PairValues& weights, int32_t pair, int32_t top_k) {
  return weights.data == nullptr ? 1 : load(weights.data, weights.dtype, weights.offset(pair, top_k));
}

void record(const Routing& routing, int32_t pair, int32_t row, int32_t expert, bool is_skipped,
            const PairValues& weights) {
  routing.row_of_pair[pair] = is_skipped ? ~row : row;
  if (routing.expert_of_row != nullptr) routing.expert_of_row[row] = is_skipped ? 0 : expert;
  if (routing.weight_of_row != nullptr) routing.weight_of_row[row] = weight_of(weights, pair, routing.top_k);
}

struct Math {
  static float exp(float x) { return std::exp(x); }
  static float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
  static float reciprocal(float x) { return 1 / x; }
  static float tanh(float x) { return std::tanh(x); }
  static float erf(float x) { return std::erf(x); }
  static float multiply_add(float a, float b, float sum) { return a * b + sum; }
  static float min(float a, float b) { return a > b ? b : a; }
  static float max(float a, float b) { return a < b ? b : a; }
};

float rounded(float value, DType dtype) {
  if (dtype == DType::kBFloat16) return from_bfloat16(to_bfloat16(value));
  return dtype == DType::kFloat16 ? static_cast<_Float16>(value) : value;
}

template <Formula kFormula>
void activate_row(const ActivationStep& step, int32_t row) {
  const float row_weight = step.row_weights != nullptr ? step.row_weights[row] : 1;
  float sum = 0;
  for (int32_t feature = 0; feature < step.features; ++feature) {
    const auto read = [&](const Matrix& matrix) {
      return matrix.data == nullptr ? 0 : load(matrix.data, step.dtype, matrix.offset(0, row, feature));
    };
    const auto write = [&](const Matrix& matrix, float value) {
      if (matrix.data != nullptr) store(matrix.data, step.dtype, matrix.offset(0, row, feature), value);
    };
    const Activated result =
        activate<Math, kFormula>(step.activation, read(step.pre.gate), read(step.pre.up));
    const float value = rounded(result.value, step.dtype);
    const float grad = read(step.grad);
    write(step.activations, row_weight * value);
    write(step.grad_pre.gate, row_weight * grad * result.by_gate);
    write(step.grad_pre.up, row_weight * grad * result.by_up);
    sum = (feature % kFeaturesInPartialSum == 0 ? 0 : sum) + grad * value;
    if (step.partial_sums != nullptr) step.partial_sum_of(row, feature) = sum;
  }
}

}  // namespace

// A counting sort. Each expert's entry in `ends` runs from its first row to its end.
void compute(const SortStep& step) {
  const Routing& routing = step.gather.routing;
  const std::span next_rows(step.ends, routing.experts);
  std::ranges::fill(next_rows, 0);
  for (int32_t pair = 0; pair < routing.pairs(); ++pair) {
    if (const int32_t expert = routing.expert_of(pair); expert < routing.experts) ++next_rows[expert];
  }
  int32_t next_skipped_row = 0;
  for (int32_t& entry : next_rows) entry = std::exchange(next_skipped_row, next_skipped_row + entry);
  for (int32_t pair = 0; pair < routing.pairs(); ++pair) {
    const int32_t expert = routing.expert_of(pair);
    const bool is_skipped = expert == routing.experts;
    record(routing, pair, is_skipped ? next_skipped_row++ : next_rows[expert]++, expert, is_skipped,
           step.weights);
  }
  compute(step.gather);
}

void compute(const LabelStep& step) {
  const TileShape unused;
  for_each_segment(Schedule<false>(step.groups, unused), [&](const Extent& segment) {
    for (int32_t row = segment.first_row; row < segment.first_row + segment.rows; ++row)
      record(step.routing, row, row, segment.group, segment.is_blank != 0, step.weights);
    if (segment.is_blank != 0) *step.used_rows.count = segment.first_row;
  });
}

void compute(const GatherStep& step) {
  if (step.rows.data == nullptr) return;
  const Routing& routing = step.routing;
  for_each_index(routing.pairs(), step.columns, [&](int32_t pair) {
    const int32_t row = routing.row_of_pair[pair];
    if (!routing.has(row) && !(step.zeroes_skipped_rows && routing.has(~row))) return;
    const float scale = row < 0 ? 0 : weight_of(step.scale, pair, routing.top_k);
    const bool reads = row >= 0 && step.tokens.data != nullptr;
    for (int32_t column = 0; column < step.columns; ++column) {
      const float value =
          reads ? load(step.tokens.data, step.dtype, step.tokens.offset(0, pair / routing.top_k, column)) : 1;
      store(step.rows.data, step.dtype, step.rows.offset(0, row < 0 ? ~row : row, column), scale * value);
    }
  });
}

void compute(const CombineStep& step) {
  const Routing& routing = step.routing;
  for_each_index(routing.tokens, int64_t{step.columns} * routing.top_k, [&](int32_t token) {
    for (int32_t column = 0; column < step.columns; ++column) {
      float sum = 0;
      for (int32_t part = 0; part < step.parts; ++part) {
        for (int32_t pair = token * routing.top_k; pair < (token + 1) * routing.top_k; ++pair) {
          const int32_t row = routing.row_of_pair[pair];
          if (!routing.has(row)) continue;
          sum += weight_of(step.scale, pair, routing.top_k) *
                 load(step.rows.data, step.dtype, step.rows.offset(part, row, column));
        }
      }
      store(step.tokens.data, step.dtype, step.tokens.offset(0, token, column), sum);
    }
  });
}

void compute(const DotStep& step) {
  const Routing& routing = step.routing;
  for_each_index(routing.pairs(), step.columns + step.partial_sums_in_row, [&](int32_t pair) {
    float sum = 0;
    if (const int32_t row = routing.row_of_pair[pair]; routing.has(row)) {
      for (int32_t i = 0; i < step.partial_sums_in_row; ++i)
        sum += step.partial_sums[int64_t{row} * step.partial_sums_in_row + i];
      const int32_t other = step.rows_are_by_expert ? routing.expert_of_row[row] : row;
      for (int32_t part = 0; part < step.parts; ++part) {
        for (int32_t column = 0; column < step.columns; ++column) {
          sum += load(step.tokens.data, step.dtype, step.tokens.offset(0, pair / routing.top_k, column)) *
                 load(step.rows.data, step.rows_dtype, step.rows.offset(part, other, column));
        }
      }
    }
    store(step.out.data, step.out.dtype, step.out.offset(pair, routing.top_k), sum);
  });
}

void compute(const ActivationStep& step) {
  with_formula(step.activation.formula, [&](auto formula) {
    for_each_index(step.used_rows.among(step.rows), step.features,
                   [&](int32_t row) { activate_row<decltype(formula)::value>(step, row); });
  });
}

void compute(const CopyStep& step) {
  for_each_index(step.groups, int64_t{step.rows} * step.columns, [&](int32_t group) {
    for (int32_t row = 0; row < step.used_rows.among(step.rows); ++row) {
      for (int32_t column = 0; column < step.columns; ++column) {
        const float value = load(step.from.data, step.from_dtype, step.from.offset(group, row, column));
        store(step.to.data, step.dtype, step.to.offset(group, row, column), step.factor_of(row) * value);
      }
    }
  });
}

}  // namespace raggedmm::cpu
