// raggedmm for C++20: the C interface, with exceptions and with the structs' sizes filled in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <stdexcept>

#include "raggedmm/raggedmm.h"

namespace raggedmm {

using Tensor = raggedmm_tensor;
using Tuning = raggedmm_tuning;
using GroupedMmArgs = raggedmm_grouped_mm_args;
using GroupedMmListArgs = raggedmm_grouped_mm_list_args;
using RouteArgs = raggedmm_route_args;
using Lora = raggedmm_lora;
using Experts = raggedmm_experts;
using LayerArgs = raggedmm_layer_args;
using LayerGradients = raggedmm_layer_gradients;
using RoutingArgs = raggedmm_routing_args;
using Quantization = raggedmm_scales;
using QuantizeArgs = raggedmm_quantize_args;
using CastArgs = raggedmm_cast_args;
using ColumnsArgs = raggedmm_columns_args;
using TransformArgs = raggedmm_transform_args;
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

namespace detail {

template <class Args>
void run(raggedmm_status (*function)(const Args*), Args args) {
  args.struct_size = sizeof args;
  throw_on_failure(function(&args));
}

template <class Args>
Plan plan(raggedmm_status (*function)(const Args*, Plan*), Args args) {
  args.struct_size = sizeof args;
  Plan plan{};
  plan.struct_size = sizeof plan;
  throw_on_failure(function(&args, &plan));
  return plan;
}

}  // namespace detail

inline Plan plan_grouped_mm(const GroupedMmArgs& args) {
  return detail::plan(raggedmm_grouped_mm_plan, args);
}
inline void grouped_mm(const GroupedMmArgs& args) { detail::run(raggedmm_grouped_mm, args); }

inline Plan plan_grouped_mm_list(const GroupedMmListArgs& args) {
  return detail::plan(raggedmm_grouped_mm_list_plan, args);
}
inline void grouped_mm_list(const GroupedMmListArgs& args) { detail::run(raggedmm_grouped_mm_list, args); }

inline Plan plan_route(const RouteArgs& args) { return detail::plan(raggedmm_route_plan, args); }
inline void route(const RouteArgs& args) { detail::run(raggedmm_route, args); }
inline void route_backward(RouteArgs args, const Tensor& grad_weights, const Tensor& grad_logits) {
  args.struct_size = sizeof args;
  throw_on_failure(raggedmm_route_backward(&args, &grad_weights, &grad_logits));
}

// An Experts or a RouteArgs, which these only point to, needs its own struct_size.
inline Plan plan_layer(LayerArgs args, std::optional<LayerGradients> gradients = std::nullopt) {
  args.struct_size = sizeof args;
  if (gradients) gradients->struct_size = sizeof *gradients;
  Plan plan{};
  plan.struct_size = sizeof plan;
  throw_on_failure(raggedmm_layer_plan(&args, gradients ? &*gradients : nullptr, &plan));
  return plan;
}

inline void layer_backward(LayerArgs args, LayerGradients gradients) {
  args.struct_size = sizeof args;
  gradients.struct_size = sizeof gradients;
  throw_on_failure(raggedmm_layer_backward(&args, &gradients));
}

inline size_t layer_workspace_bytes(LayerArgs args) {
  args.struct_size = sizeof args;
  size_t bytes = 0;
  throw_on_failure(raggedmm_layer_workspace_bytes(&args, &bytes));
  return bytes;
}

inline void moe_block(const LayerArgs& args) { detail::run(raggedmm_moe_block, args); }
inline void moe_experts(const LayerArgs& args) { detail::run(raggedmm_moe_experts, args); }
inline void grouped_mlp(const LayerArgs& args) { detail::run(raggedmm_grouped_mlp, args); }

inline Plan plan_dispatch(const RoutingArgs& args) { return detail::plan(raggedmm_dispatch_plan, args); }
inline void dispatch(const RoutingArgs& args) { detail::run(raggedmm_dispatch, args); }
inline void combine(const RoutingArgs& args) { detail::run(raggedmm_combine, args); }
inline void dot_pairs(const RoutingArgs& args) { detail::run(raggedmm_dot_pairs, args); }

inline Plan plan_quantize(const QuantizeArgs& args) { return detail::plan(raggedmm_quantize_plan, args); }
inline void quantize(const QuantizeArgs& args) { detail::run(raggedmm_quantize, args); }
inline void dequantize(const QuantizeArgs& args) { detail::run(raggedmm_dequantize, args); }

inline Plan plan_cast_weights(const CastArgs& args) { return detail::plan(raggedmm_cast_weights_plan, args); }
inline void cast_weights(const CastArgs& args) { detail::run(raggedmm_cast_weights, args); }
inline Plan plan_quantize_columns(const ColumnsArgs& args) {
  return detail::plan(raggedmm_quantize_columns_plan, args);
}
inline void quantize_columns(const ColumnsArgs& args) { detail::run(raggedmm_quantize_columns, args); }

inline void prepare(const Tensor& data, const Tensor& out, void* stream = nullptr) {
  throw_on_failure(raggedmm_prepare(&data, &out, stream));
}
inline void prepare_int4(const Tensor& data, const Tensor& out, void* stream = nullptr) {
  throw_on_failure(raggedmm_prepare_int4(&data, &out, stream));
}

inline void swizzle_scales(const Tensor& scale, const Tensor* offs, const Tensor& out,
                           void* stream = nullptr) {
  throw_on_failure(raggedmm_swizzle_scales(&scale, offs, &out, stream));
}

inline size_t transformed_bytes(TransformArgs args) {
  args.struct_size = sizeof args;
  size_t bytes = 0;
  throw_on_failure(raggedmm_transformed_bytes(&args, &bytes));
  return bytes;
}

inline void transform_and_load_data_ptrs_on_device(const TransformArgs& args) {
  detail::run(raggedmm_transform_and_load_data_ptrs_on_device, args);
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
