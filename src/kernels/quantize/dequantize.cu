// Kernels that read codes: back to values, and into the order of prepared weights.
#include "kernels/device/grid.cuh"
#include "kernels/device/packed.cuh"
#include "kernels/quantize/kernels.hpp"

namespace raggedmm::quantized {
namespace {

template <DType kDType>
__global__ void __launch_bounds__(kThreads, 4)
    dequantize(const __grid_constant__ isa::KernelParameter<DequantizeStep> step) {
  constexpr int kInVector = 16 / size_of(kDType);
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  const Extents& extents = step.extents;
  const int32_t rows = step.used_rows.among(extents.all_rows());
  device::for_each_item(rows, ceil_div(extents.columns, kStretch), [&](int32_t index, int32_t stretch) {
    const int32_t group = index / extents.rows;
    const int32_t row = index % extents.rows;
    const float global = step.source.scales.of_group(group);
    const int32_t end = std::min((stretch + 1) * kStretch, extents.columns);
    for (int32_t column = stretch * kStretch + isa::lane_index() * kInVector; column < end;
         column += isa::kWarpSize * kInVector) {
      const float scale = step.source.scales.of_block(group, row, column);
      device::Packed<kDType, kInVector>::of([&](int i) {
        return step.source.code_at(group, row, std::min(column + i, end - 1)) * scale * global;
      }).store(step.values, step.values.offset(group, row, 0), column, end);
    }
  });
}

__global__ void __launch_bounds__(kThreads)
    prepare(const __grid_constant__ isa::KernelParameter<PrepareStep> step) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  const Extents& extents = step.extents;
  device::for_each_item(
      extents.all_rows(), ceil_div(extents.columns, kStretch), [&](int32_t index, int32_t stretch) {
        const int32_t end = std::min((stretch + 1) * kStretch, extents.columns) / 4;
        for (int32_t word = stretch * kStretch / 4 + isa::lane_index(); word < end; word += isa::kWarpSize)
          step.prepare_word(index / extents.rows, index % extents.rows, word);
      });
}

}  // namespace

const void* dequantize_kernel(DType dtype) {
  return device::kernel_for(dtype, [](auto type) { return &dequantize<decltype(type)::value>; });
}

const void* prepare_kernel() { return reinterpret_cast<const void*>(&prepare); }

}  // namespace raggedmm::quantized
