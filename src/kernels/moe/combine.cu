// From rows back to their tokens: the weighted sum.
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
    }
  }
  sums.rounded().store(step.tokens, token * step.tokens.row_stride, column, step.columns);
}

// For aligned rows, and a lane for each term of the sum. The terms of all the stretch's vectors make one
// stream, of which kInFlight are loaded at once, so that a small top_k keeps as many in flight as a large
// one.
template <DType kDType>
RAGGEDMM_DEVICE void combine_stretch(const CombineStep& step, int32_t token, int32_t column, int vectors) {
  using Own = Vector<kDType>;
  constexpr int kInFlight = 8;
  constexpr int kWarpColumns = isa::kWarpSize * kVectorSize<kDType>;
  const int terms = step.parts * step.routing.top_k;
  const int part = isa::lane_index() % terms / step.routing.top_k;
  Slot own = slot_of<kDType>(step.routing, step.scale, token, isa::lane_index() % step.routing.top_k);
  // Parts lie one after another.
  own = step.routing.has(own.row) ? Slot{own.row + part * step.routing.pairs(), own.scale} : Slot{-1, 0};
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();

  Sums<kDType> sums;
  const int32_t lane_column = isa::lane_index() * kVectorSize<kDType>;
  const int32_t end = std::min(column - lane_column + vectors * kWarpColumns, step.columns);
  for (int term = 0; column - lane_column < end;) {
    Own loaded[kInFlight];
    int32_t next_column = column;
#pragma unroll
    for (int i = 0, next_term = term; i < kInFlight; ++i) {
      const int32_t row = isa::shuffle(own.row, next_term);
      loaded[i] = row >= 0 && next_column < end ? Own::at(step.rows, row * step.rows.row_stride + next_column)
                                                : Own{};
      if (++next_term == terms) next_term = 0, next_column += kWarpColumns;
    }
#pragma unroll
    for (const Own& each : loaded) {
      sums.add(isa::shuffle(own.scale, term), each);
      if (++term < terms) continue;
      if (column < end) Own::at(step.tokens, token * step.tokens.row_stride + column) = sums.rounded();
      sums = {};
      term = 0;
      column += kWarpColumns;
    }
  }
}

template <DType kDType>
__global__ void __launch_bounds__(kMostCombineThreads, 1)
    combine(const __grid_constant__ isa::KernelParameter<CombineParams> params) {
  constexpr int kWarpColumns = isa::kWarpSize * kVectorSize<kDType>;
  const CombineStep& step = params.step;
  const int vectors = params.stretch_vectors;
  const int64_t terms = int64_t{step.parts} * step.routing.top_k;
  const bool is_regular = step.rows.has_aligned_rows(kDType) && step.tokens.has_aligned_rows(kDType) &&
                          step.columns % kVectorSize<kDType> == 0 && terms > 0 && terms <= isa::kWarpSize &&
                          terms * step.routing.tokens <= kMaxExtent;
  if (!step.starts_early || !is_regular) isa::wait_for_previous_kernel();
  device::for_each_item(
      step.routing.tokens, stretches_in(step.columns, kDType, vectors), [&](int32_t token, int32_t stretch) {
        const int32_t column = stretch * vectors * kWarpColumns + isa::lane_index() * kVectorSize<kDType>;
        if (is_regular) {
          combine_stretch<kDType>(step, token, column, vectors);
        } else {
          for (int i = 0; i < vectors; ++i) combine_vector<kDType>(step, token, column + i * kWarpColumns);
        }
      });
}

}  // namespace

const void* combine_kernel(DType dtype) {
  return device::kernel_for(dtype, [](auto type) { return &combine<decltype(type)::value>; });
}

}  // namespace raggedmm::moe
