// A call on tensors that only have addresses, for tests of everything that happens before a launch.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>

#include "raggedmm/raggedmm.hpp"

namespace raggedmm {

// NOLINTNEXTLINE(performance-no-int-to-ptr)
inline void* address(uintptr_t value) { return reinterpret_cast<void*>(value); }

// Tensors with different numbers lie far apart.
inline Tensor gpu_tensor(uintptr_t number, std::initializer_list<int64_t> shape,
                         raggedmm_dtype dtype = RAGGEDMM_BFLOAT16) {
  return dense_tensor(address(number << 40), dtype, shape, RAGGEDMM_CUDA);
}

inline Tensor transposed(Tensor tensor) {
  std::swap(tensor.shape[tensor.rank - 2], tensor.shape[tensor.rank - 1]);
  std::swap(tensor.strides[tensor.rank - 2], tensor.strides[tensor.rank - 1]);
  return tensor;
}

struct Call {
  Tensor a, b, out, offs;
  Tuning tuning{.struct_size = sizeof(Tuning)};

  static Call forward(int64_t groups, int64_t rows, int64_t n, int64_t k) {
    return {gpu_tensor(1, {rows, k}), transposed(gpu_tensor(2, {groups, n, k})), gpu_tensor(3, {rows, n}),
            gpu_tensor(4, {groups}, RAGGEDMM_INT32)};
  }

  static Call weight_gradient(int64_t groups, int64_t rows, int64_t n, int64_t k) {
    return {transposed(gpu_tensor(1, {rows, n})), gpu_tensor(2, {rows, k}), gpu_tensor(3, {groups, n, k}),
            gpu_tensor(4, {groups}, RAGGEDMM_INT32)};
  }

  [[nodiscard]] GroupedMmArgs args() const {
    const bool is_batched = a.rank == 3 && b.rank == 3;
    return {.struct_size = sizeof(GroupedMmArgs),
            .mat_a = &a,
            .mat_b = &b,
            .out = &out,
            .offs = is_batched ? nullptr : &offs,
            .tuning = &tuning};
  }
};

}  // namespace raggedmm
