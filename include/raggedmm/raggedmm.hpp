// raggedmm for C++20: the C interface, with exceptions and with the structs' sizes filled in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <stdexcept>

#include "raggedmm/raggedmm.h"

namespace raggedmm {

using Tensor = raggedmm_tensor;
using Tuning = raggedmm_tuning;
using GroupedMmArgs = raggedmm_grouped_mm_args;
using GroupedMmListArgs = raggedmm_grouped_mm_list_args;
using Plan = raggedmm_plan;

class Error : public std::runtime_error {
 public:
  Error(raggedmm_status status, const char* message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] raggedmm_status status() const { return status_; }

 private:
  raggedmm_status status_;
};

inline void throw_on_failure(raggedmm_status status) {
  if (status != RAGGEDMM_OK) throw Error(status, raggedmm_last_error());
}

// A dense, row-major view of `data`.
inline Tensor dense_tensor(void* data, raggedmm_dtype dtype, std::initializer_list<int64_t> shape,
                           raggedmm_memory memory, int32_t device = 0) {
  if (shape.size() > RAGGEDMM_MAX_RANK) {
    throw Error(RAGGEDMM_INVALID_ARGUMENT, "shape has too many dimensions, expected at most 3");
  }
  Tensor tensor{data, dtype, memory, device, static_cast<int32_t>(shape.size()), {}, {}};
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    tensor.shape[i] = shape.begin()[i];
    tensor.strides[i] = stride;
    stride *= tensor.shape[i];
  }
  return tensor;
}

inline Plan plan_grouped_mm(GroupedMmArgs args) {
  args.struct_size = sizeof args;
  Plan plan{};
  plan.struct_size = sizeof plan;
  throw_on_failure(raggedmm_grouped_mm_plan(&args, &plan));
  return plan;
}

inline void grouped_mm(GroupedMmArgs args) {
  args.struct_size = sizeof args;
  throw_on_failure(raggedmm_grouped_mm(&args));
}

inline Plan plan_grouped_mm_list(GroupedMmListArgs args) {
  args.struct_size = sizeof args;
  Plan plan{};
  plan.struct_size = sizeof plan;
  throw_on_failure(raggedmm_grouped_mm_list_plan(&args, &plan));
  return plan;
}

inline void grouped_mm_list(GroupedMmListArgs args) {
  args.struct_size = sizeof args;
  throw_on_failure(raggedmm_grouped_mm_list(&args));
}

inline void load_value_on_device(std::span<const std::byte> data, const Tensor& out, void* stream = nullptr) {
  throw_on_failure(raggedmm_load_value_on_device(data.data(), data.size(), &out, stream));
}

inline void load_data_ptrs_on_device(std::span<const void* const> pointers, const Tensor& out,
                                     void* stream = nullptr) {
  throw_on_failure(raggedmm_load_data_ptrs_on_device(pointers.data(), pointers.size(), &out, stream));
}

inline void raise_device_errors() { throw_on_failure(raggedmm_check_device_errors()); }

}  // namespace raggedmm
