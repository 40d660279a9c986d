// From rows back to their tokens and pairs: the weighted sum, and the router weights' gradients.
#include "device/scan.cuh"
#include "isa/math.cuh"
#include "moe/pairs.cuh"

namespace raggedmm::moe {
namespace {

// One vector of one token. It loads kInFlight rows before it adds any, to wait once for them all.
template <DType kDType, int kInFlight, class Load>
RAGGEDMM_DEVICE Vector<kDType> sum_slots(const CombineStep& step, int32_t token, const Load& load) {
  const int32_t top_k = step.routing.top_k;
  float sums[kVectorSize<kDType>] = {};
  for (int32_t part = 0; part < step.parts; ++part) {
    for (int32_t first = token * top_k; first < (token + 1) * top_k; first += kInFlight) {
      int32_t rows[kInFlight];
      float scales[kInFlight];
      Vector<kDType> vectors[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        rows[i] = first + i < (token + 1) * top_k ? step.routing.row_of_pair[first + i] : -1;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        vectors[i] = step.routing.has(rows[i]) ? load(step.rows.offset(part, rows[i], 0)) : Vector<kDType>{};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        scales[i] =
            step.routing.has(rows[i]) ? weight_of<kDType>(step.scale, token, first + i - token * top_k) : 0;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int j = 0; j < kVectorSize<kDType>; ++j) sums[j] += scales[i] * vectors[i][j];
      }
    }
  }
  return Vector<kDType>::of([&](int j) { return sums[j]; });
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads, 3) combine(const __grid_constant__ CombineStep step) {
  using Own = Vector<kDType>;
  constexpr int kSize = kVectorSize<kDType>;
  const bool is_aligned = step.rows.has_aligned_rows(kDType) && step.columns % kSize == 0;
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  for_each_item<1>(step.routing.tokens, ceil_div(step.columns, kSize), [&](int32_t token, int32_t item) {
    const auto load_aligned = [&](int64_t offset) {
      return Own::load_aligned(step.rows, offset + item * kSize);
    };
    const auto load_any = [&](int64_t offset) {
      return Own::load(step.rows, offset, item * kSize, step.columns);
    };
    const Own sum = is_aligned ? sum_slots<kDType, 8>(step, token, load_aligned)
                               : sum_slots<kDType, 1>(step, token, load_any);
    sum.store(step.tokens, token * step.tokens.row_stride, item * kSize, step.columns);
  });
}

template <DType kDType, DType kRowsDType>
RAGGEDMM_DEVICE float add_products(const DotStep& step, int32_t token, int32_t row, float sum) {
  constexpr int kSize = kVectorSize<kDType>;
  for (int32_t part = 0; part < step.parts; ++part) {
#pragma unroll 2
    for (int32_t column = isa::lane_index() * kSize; column < step.columns;
         column += isa::kWarpSize * kSize) {
      const auto left =
          Vector<kDType>::load(step.tokens, token * step.tokens.row_stride, column, step.columns);
      const auto right = device::Packed<kRowsDType, kSize>::load(step.rows, step.rows.offset(part, row, 0),
                                                                 column, step.columns);
#pragma unroll
      for (int i = 0; i < kSize; ++i) sum = isa::multiply_add(left[i], right[i], sum);
    }
  }
  return sum;
}

// A warp for each pair.
template <DType kDType>
__global__ void __launch_bounds__(kThreads) dot(const __grid_constant__ DotStep step) {
  const Routing& routing = step.routing;
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  for_each_item<isa::kWarpSize>(routing.pairs(), 1, [&](int32_t pair, int32_t /*item*/) {
    float sum = 0;
    if (const int32_t row = routing.row_of_pair[pair]; routing.has(row)) {
      for (int32_t i = isa::lane_index(); i < step.partial_sums_in_row; i += isa::kWarpSize)
        sum += step.partial_sums[int64_t{row} * step.partial_sums_in_row + i];
      const int32_t other = step.rows_are_by_expert ? routing.expert_of_row[row] : row;
      const int32_t token = pair / routing.top_k;
      sum = step.rows_dtype == kDType ? add_products<kDType, kDType>(step, token, other, sum)
                                      : add_products<kDType, DType::kFloat32>(step, token, other, sum);
    }
    sum = device::sum_over_lanes<isa::kWarpSize>(sum);
    if (isa::lane_index() == 0)
      device::Elements<kDType>(step.out.data, step.out.dtype)
          .store(step.out.offset(pair, routing.top_k), sum);
  });
}

}  // namespace

const void* combine_kernel(DType dtype) {
  return kernel_for(dtype, [](auto type) { return &combine<decltype(type)::value>; });
}

const void* dot_kernel(DType dtype) {
  return kernel_for(dtype, [](auto type) { return &dot<decltype(type)::value>; });
}

}  // namespace raggedmm::moe
