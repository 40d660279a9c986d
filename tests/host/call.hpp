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

// Four groups, 256 by 256.
struct QuantizedCall : Call {
  Tensor scale_a, scale_b;
  Quantization of_a{sizeof(Quantization), RAGGEDMM_FP8_1X128, 0, &scale_a};
  Quantization of_b{sizeof(Quantization), 0, 0, &scale_b};
  GroupedMmArgs all = args();

  QuantizedCall(int64_t rows, raggedmm_format format)
      : Call(forward(4, rows, 256, 256)),
        scale_a(gpu_tensor(5, {rows, 2}, RAGGEDMM_FLOAT32)),
        scale_b(gpu_tensor(6, {4, 256, 8}, RAGGEDMM_FLOAT8_E8M0)) {
    of_b.format = format;
    all.scales_b = &of_b;
    b.dtype = RAGGEDMM_FLOAT8_E4M3;
    if (format == RAGGEDMM_MXFP4) b = transposed(gpu_tensor(2, {4, 256, 128}, RAGGEDMM_UINT8));
    if (format != RAGGEDMM_FP8_128X128) return;
    a.dtype = RAGGEDMM_FLOAT8_E4M3;
    all.scales_a = &of_a;
    scale_b = gpu_tensor(6, {4, 2, 2}, RAGGEDMM_FLOAT32);
  }
};

// A gated layer, and all of its gradients. Its arguments point into it.
struct LayerCall {
  Tensor x, out, ids, weights, gate_up, down, pre;
  Tensor grad_x, grad_weights, grad_gate_up, grad_down;
  Tuning tuning{.struct_size = sizeof(Tuning)};
  Experts experts{sizeof(Experts), &gate_up, nullptr, &down};
  Experts grad_experts{sizeof(Experts), &grad_gate_up, nullptr, &grad_down};
  LayerArgs args{.struct_size = sizeof(LayerArgs),
                 .x = &x,
                 .out = &out,
                 .topk_ids = &ids,
                 .router_weights = &weights,
                 .experts = &experts,
                 .preactivations = &pre,
                 .tuning = &tuning,
                 .workspace = address(4096),
                 .workspace_bytes = size_t{1} << 39};
  LayerGradients gradients{sizeof(LayerGradients), &out, &grad_x, &grad_weights, &grad_experts};

  LayerCall(int64_t tokens, int64_t top_k, int64_t count, int64_t hidden, int64_t features)
      : x(gpu_tensor(1, {tokens, hidden})),
        out(gpu_tensor(2, {tokens, hidden})),
        ids(gpu_tensor(3, {tokens, top_k}, RAGGEDMM_INT32)),
        weights(gpu_tensor(4, {tokens, top_k})),
        gate_up(gpu_tensor(5, {count, 2 * features, hidden})),
        down(gpu_tensor(6, {count, hidden, features})),
        pre(gpu_tensor(7, {tokens * top_k, 2 * features})),
        grad_x(gpu_tensor(8, {tokens, hidden})),
        grad_weights(gpu_tensor(9, {tokens, top_k})),
        grad_gate_up(gpu_tensor(10, {count, 2 * features, hidden})),
        grad_down(gpu_tensor(11, {count, hidden, features})) {}
  LayerCall(const LayerCall&) = delete;
  LayerCall& operator=(const LayerCall&) = delete;
};

// The same behind a router that writes its ids, and beside a gated shared expert.
struct BlockCall : LayerCall {
  Tensor router, shared_gate_up, shared_down, shared_gate;
  RouteArgs route{.struct_size = sizeof(RouteArgs), .router = &router, .ids = &ids, .scale = 1};
  Experts shared{sizeof(Experts), &shared_gate_up, nullptr, &shared_down};

  BlockCall(int64_t tokens, int64_t top_k, int64_t count, int64_t hidden, int64_t features)
      : LayerCall(tokens, top_k, count, hidden, features),
        router(gpu_tensor(12, {count, hidden})),
        shared_gate_up(gpu_tensor(13, {1, 2 * features, hidden})),
        shared_down(gpu_tensor(14, {1, hidden, features})),
        shared_gate(gpu_tensor(15, {1, hidden})) {
    route.top_k = static_cast<int32_t>(top_k);
    args.topk_ids = args.router_weights = args.preactivations = nullptr;
    args.route = &route;
    args.shared = &shared;
    args.shared_gate = &shared_gate;
  }
};

}  // namespace raggedmm
