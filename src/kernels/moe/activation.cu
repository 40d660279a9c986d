// The activation and its gradient as a kernel of their own, for products that cannot fuse them.
#include "core/quantized.hpp"
#include "kernels/device/activation.cuh"
#include "kernels/device/encode.cuh"
#include "kernels/moe/pairs.cuh"

namespace raggedmm::moe {
namespace {

// Those past the last feature are zero.
template <DType kDType>
RAGGEDMM_DEVICE device::GateUpOctets<kDType> load_pre(const Halves& pre, int32_t row, int32_t feature,
                                                      int32_t features) {
  using Octet = device::Octet<kDType>;
  if constexpr (size_of(kDType) == 2) {
    if (pre.are_interleaved()) {
      const auto load = [&](int32_t column) {
        return Octet::load({pre.gate.data, 0, 0, 1}, row * pre.gate.row_stride, column, 2 * features);
      };
      return device::GateUpOctets<kDType>{load(2 * feature), load(2 * feature + kOctet)}.separated();
    }
  }
  const auto load = [&](const Matrix& half) {
    return half.data == nullptr ? Octet{} : Octet::load(half, row * half.row_stride, feature, features);
  };
  return {load(pre.gate), load(pre.up)};
}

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
  const auto pre = load_pre<kDType>(step.pre, row, feature, step.features);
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

// A lane takes 16 features, and eight lanes share a scale. The rows of codes have room for whole pieces.
template <Formula kFormula>
RAGGEDMM_DEVICE void quantize_piece(const QuantizeStep& step, int32_t row, int32_t feature) {
  constexpr DType kDType = DType::kBFloat16;
  const int32_t features = step.extents.columns;
  const device::GateUpOctets<kDType> pre[] = {load_pre<kDType>(step.pre, row, feature, features),
                                              load_pre<kDType>(step.pre, row, feature + kOctet, features)};
  const device::Octet<kDType> values[] = {device::activate_octet<kFormula>(step.activation, pre[0]),
                                          device::activate_octet<kFormula>(step.activation, pre[1])};
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 2 * kOctet; ++i)
    largest = isa::max_or_nan(largest, std::fabs(values[i / kOctet][i % kOctet]));
  const BlockScale<Format::kFp8Block1x128> scale(
      device::largest_over_lanes<kFp8Block / (2 * kOctet)>(largest), step.rounding);
  if (feature >= features) return;
  if (feature % kFp8Block == 0) step.store_scale(0, row, feature, scale);
  Vector<kDType> codes;
#pragma unroll
  for (int word = 0; word < 4; ++word)
    codes.words[word] = device::encode_word(scale, [&](int i) { return values[word / 2][word % 2 * 4 + i]; });
  Vector<kDType>::at(step.result.codes, (row * step.result.codes.row_stride + feature) / 2) = codes;
}

__global__ void __launch_bounds__(kMostActivationCodesThreads, 1)
    activation_codes(const __grid_constant__ isa::KernelParameter<QuantizeStep> step) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  with_formula(step.activation.formula, [&](auto formula) {
    const int32_t stretches = ceil_div(step.extents.columns, kQuantizedFeatures);
    device::for_each_item(step.written_rows(), stretches, [&](int32_t row, int32_t stretch) {
      quantize_piece<decltype(formula)::value>(step, row,
                                               stretch * kQuantizedFeatures + isa::lane_index() * 2 * kOctet);
    });
  });
}

}  // namespace

const void* activation_codes_kernel() { return reinterpret_cast<const void*>(&activation_codes); }

const void* activation_kernel(DType dtype) {
  return device::kernel_for(dtype, [](auto type) { return &activation<decltype(type)::value>; });
}

}  // namespace raggedmm::moe
