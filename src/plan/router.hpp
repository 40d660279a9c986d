// How the router's product is cut, and when it joins the routing.
#pragma once

#include <cstdint>

#include "core/request.hpp"
#include "core/route.hpp"

namespace raggedmm::plan {

// The reduction is summed in parts, so that a few tokens can keep several SMs busy. It depends on the width
// alone, so that a logit has the same bits in any batch.
int32_t router_parts(int32_t hidden);

// Deals the step out to blocks. False if the product must take a GEMM kernel instead.
bool cut_router(RouterStep& step, const Request& products);

}  // namespace raggedmm::plan
