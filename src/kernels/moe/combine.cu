// From rows back to their tokens: the weighted sum.
#include "kernels/isa/memory.cuh"
#include "kernels/moe/pairs.cuh"

namespace raggedmm::moe {
namespace {

template <DType kDType>
struct Sums {
  float values[kVectorSize<kDType>] = {};

  RAGGEDMM_DEVICE void add(float scale, const Vector<kDType>& vector) {
#pragma unroll
    for (int i = 0; i < kVectorSize<kDType>; ++i) values[i] += scale * vector[i];
  }

  [[nodiscard]] RAGGEDMM_DEVICE Vector<kDType> rounded() const {
    return Vector<kDType>::of([&](int i) { return values[i]; });
  }
};

// For any strides, and any number of slots.
template <DType kDType>
RAGGEDMM_DEVICE void combine_vector(const CombineStep& step, int32_t token, int32_t column) {
  Sums<kDType> sums;
  for (int32_t part = 0; part < step.parts; ++part) {
    for (int32_t slot = 0; slot < step.routing.top_k; ++slot) {
      const auto [row, scale] = slot_of<kDType>(step.routing, step.scale, token, slot);
      if (step.routing.has(row))
        sums.add(scale,
                 Vector<kDType>::load(step.rows, step.rows.offset(part, row, 0), column, step.columns));
      if (row == kDroppedPair) sums.add(float_of(kFloatNaN), {});
    }
  }
  for (const Addend& addend : step.addends) {
    if (addend.values.data == nullptr) continue;
    sums.add(weight_of<kDType>(addend.scale, token, 0),
             Vector<kDType>::load(addend.values, token * addend.values.row_stride, column, step.columns));
  }
  sums.rounded().store(step.tokens, token * step.tokens.row_stride, column, step.columns);
}

// A row to add, unless it is null.
struct Term {
  void* row;
  float scale;
};

template <DType kDType>
RAGGEDMM_DEVICE Term term_of(const CombineStep& step, int32_t token, int index) {
  const auto row_of = [](const Matrix& matrix, int64_t row) {
    return &Vector<kDType>::at(matrix, row * matrix.row_stride);
  };
  const Routing& routing = step.routing;
  if (const int later = index - step.parts * routing.top_k; later >= 0) {
    const Addend& addend = step.addends[later == 0 && step.addends[0].values.data != nullptr ? 0 : 1];
    return {row_of(addend.values, token), weight_of<kDType>(addend.scale, token, 0)};
  }
  const auto [row, scale] = slot_of<kDType>(routing, step.scale, token, index % routing.top_k);
  if (!routing.has(row)) return {nullptr, row == kDroppedPair ? float_of(kFloatNaN) : 0};
  return {row_of(step.rows, row + index / routing.top_k * routing.rows),
          scale};  // parts lie one after another
}

// Moves the terms that add something to the first lanes, and returns how many to take. On a rank with few of
// the experts, most add nothing.
RAGGEDMM_DEVICE int drop_empty(Term& own, int terms) {
  uint32_t kept = isa::ballot(isa::lane_index() < terms && (own.row != nullptr || own.scale != 0));
  const int count = isa::count_set_bits(kept);
  if (count == terms) return count;
  for (int lane = 0; lane < std::min(isa::lane_index(), count - 1); ++lane) kept &= kept - 1;
  const int source = count == 0 ? 0 : isa::lowest_set_bit(kept);
  own = {isa::shuffle(own.row, source), isa::shuffle(own.scale, source)};
  return std::max(count, 1);
}

// These two are for aligned rows, and a lane for each term of the sum.
//
// A small batch waits for each round of loads, so one round holds most models' terms. ptxas would give loads
// that have a condition the same registers, and so wait for each. Hence a missing row reads the token's own.
template <DType kDType>
RAGGEDMM_DEVICE void combine_short(const CombineStep& step, int32_t token, int32_t column, Term own,
                                   int terms) {
  using Own = Vector<kDType>;
  constexpr int kInFlight = 12;
  const Matrix result = step.tokens.moved(kDType, token, 0);
  const uint32_t have_rows = isa::ballot(own.row != nullptr);
  void* readable = own.row != nullptr ? own.row : result.data;
  Sums<kDType> sums;
#pragma unroll 1
  for (int first = 0; first < terms; first += kInFlight) {
    Own loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      loaded[i] = Own::at({isa::shuffle(readable, first + i)}, column < step.columns ? column : 0);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float scale = isa::shuffle(own.scale, first + i);
      const bool is_term = first + i < terms;
      sums.add(is_term ? scale : 0, is_term && (have_rows >> (first + i) & 1) != 0 ? loaded[i] : Own{});
    }
  }
  if (column < step.columns) Own::at(result, column) = sums.rounded();
}

// A large batch is fastest with few registers, and so many warps.
template <DType kDType>
RAGGEDMM_DEVICE void combine_stretch(const CombineStep& step, int32_t token, int32_t column, Term own,
                                     int terms) {
  using Own = Vector<kDType>;
  constexpr int kTermsInFlight = 2;
  const auto is_inside = [&](int vector) { return column + vector * kWarpColumns<kDType> < step.columns; };
  Sums<kDType> sums[kStretchVectors];
#pragma unroll 1
  for (int first = 0; first < terms; first += kTermsInFlight) {
    Own loaded[kTermsInFlight][kStretchVectors];
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      const Matrix row{isa::shuffle(own.row, first + i)};
#pragma unroll
      for (int vector = 0; vector < kStretchVectors; ++vector) {
        const bool exists = first + i < terms && row.data != nullptr && is_inside(vector);
        loaded[i][vector] = exists ? (&Own::at(row, column))[vector * isa::kWarpSize] : Own{};
      }
    }
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      const float scale = isa::shuffle(own.scale, first + i);
#pragma unroll
      for (int vector = 0; vector < kStretchVectors; ++vector)
        sums[vector].add(first + i < terms ? scale : 0, loaded[i][vector]);
    }
  }
  Own* to = &Own::at(step.tokens, token * step.tokens.row_stride + column);
#pragma unroll
  for (int vector = 0; vector < kStretchVectors; ++vector, to += isa::kWarpSize) {
    if (is_inside(vector)) *to = sums[vector].rounded();
  }
}

template <DType kDType, bool kIsShort>
__global__ void __launch_bounds__(most_combine_threads(kIsShort), 1)
    combine(const __grid_constant__ isa::KernelParameter<CombineStep> step) {
  constexpr int kVectors = combined_vectors(kIsShort);
  int64_t terms = int64_t{step.parts} * step.routing.top_k;
  bool is_regular = step.rows.has_aligned_rows(kDType) && step.tokens.has_aligned_rows(kDType) &&
                    step.columns % kVectorSize<kDType> == 0 &&
                    int64_t{step.parts} * step.routing.rows <= kMaxExtent;
  for (const Addend& addend : step.addends) {
    terms += addend.values.data != nullptr ? 1 : 0;
    is_regular &= addend.values.data == nullptr || addend.values.has_aligned_rows(kDType);
  }
  is_regular &= terms > 0 && terms <= isa::kWarpSize;
  if (!step.starts_early || !is_regular) isa::wait_for_previous_kernel();
  device::for_each_item(
      step.routing.tokens, stretches_in(step.columns, kDType, kVectors), [&](int32_t token, int32_t stretch) {
        const int32_t column =
            stretch * kVectors * kWarpColumns<kDType> + isa::lane_index() * kVectorSize<kDType>;
        if (!is_regular) {
          for (int i = 0; i < kVectors; ++i)
            combine_vector<kDType>(step, token, column + i * kWarpColumns<kDType>);
          return;
        }
        auto count = static_cast<int>(terms);
        Term own = term_of<kDType>(step, token, isa::lane_index() % count);
        if constexpr (!kIsShort) count = drop_empty(own, count);
        isa::wait_for_previous_kernel();
        isa::let_next_kernel_launch();
        if constexpr (kIsShort) {
          combine_short<kDType>(step, token, column, own, count);
        } else {
          combine_stretch<kDType>(step, token, column, own, count);
        }
      });
  // No sort has seen these ids.
  if (step.routing.row_of_pair != nullptr || step.routing.expert_map == nullptr) return;
  for (int32_t pair = isa::thread_index(); pair < step.routing.pairs(); pair += isa::block_size()) {
    if (const uint32_t errors = step.routing.errors_of(pair); errors != 0)
      isa::atomic_or(step.error_word, errors);
  }
}

}  // namespace

const void* combine_kernel(DType dtype, bool is_short) {
  return device::kernel_for(dtype, [&](auto type) {
    return is_short ? &combine<decltype(type)::value, true> : &combine<decltype(type)::value, false>;
  });
}

}  // namespace raggedmm::moe
