// The activation and its gradient as a kernel of their own, for products that cannot fuse them.
#include "device/activation.cuh"

#include "moe/pairs.cuh"

namespace raggedmm::moe {
namespace {

template <DType kDType>
__global__ void __launch_bounds__(kThreads) activation(const __grid_constant__ ActivationStep step) {
  using Quad = device::Quad<kDType>;
  const bool is_gated = step.activation.is_gated();
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  const int32_t stretches = ceil_div(step.features, isa::kWarpSize * device::kQuad);
  for_each_item<isa::kWarpSize>(step.rows, stretches, [&](int32_t row, int32_t stretch) {
    const int32_t feature = (stretch * isa::kWarpSize + isa::lane_index()) * device::kQuad;
    const auto load = [&](const Matrix& matrix) {
      return matrix.data == nullptr ? Quad{}
                                    : Quad::load(matrix, row * matrix.row_stride, feature, step.features);
    };
    const auto store = [&](const Quad& quad, const Matrix& matrix) {
      if (matrix.data != nullptr) quad.store(matrix, row * matrix.row_stride, feature, step.features);
    };
    const device::QuadPair<kDType> pre{load(step.pre.gate), is_gated ? load(step.pre.up) : Quad{}};
    if (step.grad.data == nullptr && step.row_weights == nullptr) {
      with_curve(step.activation.curve, [&](auto curve) {
        store(device::activate_quad<decltype(curve)::value>(step.activation, pre), step.activations);
      });
      return;
    }
    const float row_weight = step.row_weights != nullptr ? step.row_weights[row] : 1;
    const auto result = device::differentiate_quad(step.activation, pre, load(step.grad), row_weight);
    store(result.activations, step.activations);
    store(result.grad_pre.gate, step.grad_pre.gate);
    if (is_gated) store(result.grad_pre.up, step.grad_pre.up);
    if (step.partial_sums != nullptr && feature % kFeaturesInPartialSum == 0 && feature < step.features) {
      step.partial_sums[int64_t{row} * step.partial_sums_in_row() + feature / kFeaturesInPartialSum] =
          result.partial_sum;
    }
  });
}

}  // namespace

const void* activation_kernel(DType dtype) {
  return kernel_for(dtype, [](auto type) { return &activation<decltype(type)::value>; });
}

}  // namespace raggedmm::moe
