// The activation and its gradient as a kernel of their own, for products that cannot fuse them.
#include "kernels/device/activation.cuh"
#include "kernels/moe/pairs.cuh"

namespace raggedmm::moe {
namespace {

template <Formula kFormula, DType kDType>
RAGGEDMM_DEVICE void run_octet(const ActivationStep& step, int32_t row, int32_t feature) {
  using Octet = device::Octet<kDType>;
  const auto load = [&](const Matrix& matrix) {
    return matrix.data == nullptr ? Octet{}
                                  : Octet::load(matrix, row * matrix.row_stride, feature, step.features);
  };
  const auto store = [&](const Octet& octet, const Matrix& matrix) {
    if (matrix.data != nullptr) octet.store(matrix, row * matrix.row_stride, feature, step.features);
  };
  const device::GateUpOctets<kDType> pre{load(step.pre.gate), load(step.pre.up)};
  if (step.grad.data == nullptr && step.row_weights == nullptr) {
    store(device::activate_octet<kFormula>(step.activation, pre), step.activations);
    return;
  }
  const float row_weight = step.row_weights != nullptr ? step.row_weights[row] : 1;
  const auto result =
      device::differentiate_octet<kFormula>(step.activation, pre, load(step.grad), row_weight);
  store(result.activations, step.activations);
  store(result.grad_pre.gate, step.grad_pre.gate);
  store(result.grad_pre.up, step.grad_pre.up);
  if (step.partial_sums != nullptr && feature % kFeaturesInPartialSum == 0 && feature < step.features)
    step.partial_sum_of(row, feature) = result.partial_sum;
}

template <DType kDType>
__global__ void __launch_bounds__(kMostThreads)
    activation(const __grid_constant__ isa::KernelParameter<ActivationStep> step) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  with_formula(step.activation.formula, [&](auto formula) {
    const int32_t stretches = ceil_div(step.features, isa::kWarpSize * kOctet);
    device::for_each_item(step.used_rows.among(step.rows), stretches, [&](int32_t row, int32_t stretch) {
      run_octet<decltype(formula)::value, kDType>(step, row,
                                                  (stretch * isa::kWarpSize + isa::lane_index()) * kOctet);
    });
  });
}

}  // namespace

const void* activation_kernel(DType dtype) {
  return device::kernel_for(dtype, [](auto type) { return &activation<decltype(type)::value>; });
}

}  // namespace raggedmm::moe
