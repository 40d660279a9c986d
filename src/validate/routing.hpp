// The layer's first and last steps as calls of their own, for experts that the library does not compute.
#pragma once

#include "core/steps.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/workspace.hpp"

namespace raggedmm {

// Without topk_ids, only its `gather` is to be run.
SortStep dispatch_step(const raggedmm_routing_args& args, CallMemory& memory);
CombineStep combine_step(const raggedmm_routing_args& args, CallMemory& memory);
DotStep dot_step(const raggedmm_routing_args& args, CallMemory& memory);

}  // namespace raggedmm
