// Casts, scales and aligns an adapter's small matrices.
#include "kernels/device/grid.cuh"
#include "kernels/device/packed.cuh"
#include "kernels/moe/kernels.hpp"

namespace raggedmm::moe {
namespace {

template <DType kFrom, DType kTo>
RAGGEDMM_DEVICE void copy_piece(const CopyStep& step, int32_t group, int64_t row, int32_t column) {
  const float factor = step.factor_of(row);
  const auto values = device::Packed<kFrom, kCopiedElements>::load(step.from, step.from.offset(group, row, 0),
                                                                   column, step.columns);
  device::Packed<kTo, kCopiedElements>::of([&](int i) {
    return factor * values[i];
  }).store(step.to, step.to.offset(group, row, 0), column, step.columns);
}

template <DType kDType>
__global__ void __launch_bounds__(kMostThreads)
    copy(const __grid_constant__ isa::KernelParameter<CopyStep> step) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  const int32_t pieces_in_row = ceil_div(step.columns, kCopiedElements);
  const int64_t pieces = int64_t{step.used_rows.among(step.rows)} * pieces_in_row;
  if (pieces == 0) return;
  const auto stretches = static_cast<int32_t>(ceil_div<int64_t>(pieces, isa::kWarpSize));
  device::for_each_item(step.groups, stretches, [&](int32_t group, int32_t stretch) {
    const int64_t piece = int64_t{stretch} * isa::kWarpSize + isa::lane_index();
    if (piece >= pieces) return;
    const int64_t row = piece / pieces_in_row;
    const auto column = static_cast<int32_t>(piece % pieces_in_row) * kCopiedElements;
    step.from_dtype == kDType ? copy_piece<kDType, kDType>(step, group, row, column)
                              : copy_piece<DType::kFloat32, kDType>(step, group, row, column);
  });
}

}  // namespace

const void* copy_kernel(DType dtype) {
  return device::kernel_for(dtype, [](auto type) { return &copy<decltype(type)::value>; });
}

}  // namespace raggedmm::moe
