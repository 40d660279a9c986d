// The router, and the whole block: router, experts and shared expert.
#pragma once

#include "backends/executor.hpp"
#include "validate/layer.hpp"

namespace raggedmm::layer {

// `products` has the device and the tuning. Returns the step, with the buffers that it was given.
RouteStep route(RouteRequest request, const Request& products, Executor& executor);

void block(const LayerRequest& given, const RouteRequest& request, Executor& executor);

}  // namespace raggedmm::layer
