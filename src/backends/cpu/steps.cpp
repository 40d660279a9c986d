#include "backends/cpu/steps.hpp"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <cstring>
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
  if (!routing.has(row)) return;
  if (routing.token_of_row != nullptr) routing.token_of_row[row] = pair / routing.top_k;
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

// What a GPU would report in its status word.
void require_good_pair(const Routing& routing, int32_t pair) {
  const uint32_t errors = routing.errors_of(pair);
  if (errors == 0) return;
  const int64_t given = routing.given_for(pair);
  RAGGEDMM_REQUIRE(errors != kBadCounts, "counts[%d] is %" PRId64 ", expected 0 to %d",
                   pair / routing.slab_tokens, given, routing.slab_tokens);
  RAGGEDMM_REQUIRE(given >= 0 && given < routing.mapped_ids,
                   "topk_ids[%d, %d] is %" PRId64 ", expected 0 to %d, as expert_map has %d entries",
                   pair / routing.top_k, pair % routing.top_k, given, routing.mapped_ids - 1,
                   routing.mapped_ids);
  fail(RAGGEDMM_INVALID_ARGUMENT, "expert_map[%" PRId64 "] is %d, expected -1 to %d", given,
       routing.expert_map[given], routing.experts - 1);
}

void require_room(const SortStep& step) {
  const Routing& routing = step.gather.routing;
  const auto pairs_of = [&](int32_t expert) {
    int32_t count = 0;
    for (int32_t pair = 0; pair < routing.pairs(); ++pair) count += routing.expert_of(pair) == expert ? 1 : 0;
    return count;
  };
  int32_t needed = step.slab_rows > 0 ? 0 : routing.pairs() - pairs_of(routing.experts);
  for (int32_t expert = 0; expert < routing.experts && step.slab_rows > 0; ++expert)
    needed = std::max(needed, pairs_of(expert));
  const int32_t capacity = step.slab_rows > 0 ? step.slab_rows : routing.rows;
  RAGGEDMM_REQUIRE(needed <= capacity, "capacity is %d, expected at least %d for these pairs", capacity,
                   needed);
}

}  // namespace

// A counting sort. Each expert's entry in `ends` runs from its first row to its end.
void compute(const SortStep& step) {
  const Routing& routing = step.gather.routing;
  for (int32_t pair = 0; pair < routing.pairs(); ++pair) require_good_pair(routing, pair);
  require_room(step);
  const std::span next_rows(step.ends, routing.experts);
  std::ranges::fill(next_rows, 0);
  for (int32_t pair = 0; pair < routing.pairs(); ++pair) {
    if (const int32_t expert = routing.expert_of(pair); expert < routing.experts) ++next_rows[expert];
  }
  int32_t next_skipped_row = 0;
  for (int32_t& entry : next_rows)
    entry = std::exchange(next_skipped_row, next_skipped_row + (step.slab_rows > 0 ? step.slab_rows : entry));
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

void compute(const GatherCodesStep& step) {
  const Routing& routing = step.routing;
  for_each_index(routing.pairs(), step.parts[0].columns, [&](int32_t pair) {
    const int32_t row = routing.row_of_pair[pair];
    for (const auto& [tokens, rows, columns, size] : step.parts) {
      for (int32_t column = 0; column < columns && routing.has(row); ++column) {
        std::memcpy(
            static_cast<char*>(rows.data) + rows.offset(0, row, column) * size,
            static_cast<const char*>(tokens.data) + tokens.offset(0, pair / routing.top_k, column) * size,
            size);
      }
    }
  });
}

namespace {

float combined(const CombineStep& step, int32_t token, int32_t column) {
  const Routing& routing = step.routing;
  float sum = 0;
  for (int32_t part = 0; part < step.parts; ++part) {
    for (int32_t pair = token * routing.top_k; pair < (token + 1) * routing.top_k; ++pair) {
      const int32_t row = routing.row_of_pair[pair];
      if (row == kDroppedPair) return NAN;
      if (!routing.has(row)) continue;
      sum += weight_of(step.scale, pair, routing.top_k) *
             load(step.rows.data, step.dtype, step.rows.offset(part, row, column));
    }
  }
  for (const auto& [values, scale] : step.addends) {
    if (values.data != nullptr)
      sum += weight_of(scale, token, 1) * load(values.data, step.dtype, values.offset(0, token, column));
  }
  return sum;
}

}  // namespace

void compute(const CombineStep& step) {
  for_each_index(step.routing.tokens, int64_t{step.columns} * step.routing.top_k, [&](int32_t token) {
    for (int32_t column = 0; column < step.columns; ++column)
      store(step.tokens.data, step.dtype, step.tokens.offset(0, token, column),
            combined(step, token, column));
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
