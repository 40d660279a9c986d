// Casts, scales and aligns an adapter's small matrices.
#include "kernels/device/elements.cuh"
#include "kernels/device/grid.cuh"
#include "kernels/moe/kernels.hpp"

namespace raggedmm::moe {
namespace {

template <DType kDType>
__global__ void __launch_bounds__(kMostThreads)
    copy(const __grid_constant__ isa::KernelParameter<CopyStep> step) {
  constexpr int kPerLane = kCopiedElements / isa::kWarpSize;
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  const device::Elements<kDType> from(step.from.data, step.from_dtype);
  const device::Elements<kDType> to(step.to.data, step.dtype);
  const int64_t count = int64_t{step.used_rows.among(step.rows)} * step.columns;
  if (count == 0) return;
  const auto stretches = static_cast<int32_t>(ceil_div<int64_t>(count, kCopiedElements));
  device::for_each_item(step.groups, stretches, [&](int32_t group, int32_t stretch) {
    const auto index_of = [&](int i) {
      return int64_t{stretch} * kCopiedElements + int64_t{i} * isa::kWarpSize + isa::lane_index();
    };
    // All loads come first, to wait once.
    float values[kPerLane] = {};
    int64_t places[kPerLane] = {};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (index_of(i) >= count) break;
      const int64_t row = index_of(i) / step.columns;
      const int64_t column = index_of(i) % step.columns;
      values[i] = step.factor_of(row) * from.widen(from.load_bits(step.from.offset(group, row, column)));
      places[i] = step.to.offset(group, row, column);
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (index_of(i) < count) to.store(places[i], values[i]);
    }
  });
}

}  // namespace

// FP32 elements need no 16-bit type.
const void* copy_kernel(DType dtype) {
  return reinterpret_cast<const void*>(dtype == DType::kFloat16 ? &copy<DType::kFloat16>
                                                                : &copy<DType::kBFloat16>);
}

}  // namespace raggedmm::moe
