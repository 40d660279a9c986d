// A call of the router after validation.
#pragma once

#include <cstdint>

#include "core/route.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/tensor_lists.hpp"

namespace raggedmm {

struct RouteRequest {
  RouteStep step;
  // If it has a router, the step's logits are yet to be multiplied.
  bool has_router = false;
  Matrix x, router, gate;
  DType dtype = DType::kBFloat16;
  int32_t hidden = 0;
};

RouteRequest validate(const raggedmm_route_args& args, CallMemory& memory);
// For the whole block, which need not be given ids and weights.
RouteRequest block_route(const raggedmm_route_args& args, const Argument& x, Accesses& accesses);
RouteGradientStep route_gradient_step(const raggedmm_route_args& args, const raggedmm_tensor* grad_weights,
                                      const raggedmm_tensor* grad_logits, CallMemory& memory);

}  // namespace raggedmm
