// The layer's first and last steps as calls of their own, for experts that the library does not compute.
#pragma once

#include "raggedmm/raggedmm.h"

namespace raggedmm::layer {

raggedmm_plan plan_dispatch(const raggedmm_routing_args& args);
void dispatch(const raggedmm_routing_args& args);
void combine(const raggedmm_routing_args& args);
void dot_pairs(const raggedmm_routing_args& args);

}  // namespace raggedmm::layer
