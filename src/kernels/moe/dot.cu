// The router weights' gradients.
#include "kernels/device/scan.cuh"
#include "kernels/isa/math.cuh"
#include "kernels/moe/pairs.cuh"

namespace raggedmm::moe {
namespace {

template <DType kDType, DType kRowsDType>
RAGGEDMM_DEVICE float add_products(const DotStep& step, int32_t token, int32_t row, float sum) {
  constexpr int kSize = kVectorSize<kDType>;
  for (int32_t part = 0; part < step.parts; ++part) {
#pragma unroll 2
    for (int32_t column = isa::lane_index() % kDotLanes * kSize; column < step.columns;
         column += kDotLanes * kSize) {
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

template <DType kDType>
__global__ void __launch_bounds__(kMostThreads)
    dot(const __grid_constant__ isa::KernelParameter<DotStep> step) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  const Routing& routing = step.routing;
  // Whole warps take turns, as their lanes sum together.
  constexpr int kPairsInWarp = isa::kWarpSize / kDotLanes;
  device::for_each_item(ceil_div(routing.pairs(), kPairsInWarp), 1, [&](int32_t turn, int32_t /*item*/) {
    const int32_t pair = turn * kPairsInWarp + isa::lane_index() / kDotLanes;
    const int32_t row = pair < routing.pairs() ? routing.row_of_pair[pair] : -1;
    float sum = 0;
    if (routing.has(row)) {
#pragma unroll 4
      for (int32_t i = isa::lane_index() % kDotLanes; i < step.partial_sums_in_row; i += kDotLanes)
        sum += step.partial_sums[int64_t{row} * step.partial_sums_in_row + i];
      const int32_t other = step.rows_are_by_expert ? routing.expert_of_row[row] : row;
      const int32_t token = pair / routing.top_k;
      sum = step.rows_dtype == kDType ? add_products<kDType, kDType>(step, token, other, sum)
                                      : add_products<kDType, DType::kFloat32>(step, token, other, sum);
    }
    sum = device::sum_over_lanes<kDotLanes>(sum);
    if (pair < routing.pairs() && isa::lane_index() % kDotLanes == 0)
      device::Elements<kDType>(step.out.data, step.out.dtype)
          .store(step.out.offset(pair, routing.top_k), sum);
  });
}

}  // namespace

const void* dot_kernel(DType dtype) {
  return device::kernel_for(dtype, [](auto type) { return &dot<decltype(type)::value>; });
}

}  // namespace raggedmm::moe
