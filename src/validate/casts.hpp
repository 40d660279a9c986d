// From the calls that make the operands of FP8 training to their steps.
#pragma once

#include "core/casts.hpp"
#include "core/request.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/workspace.hpp"

namespace raggedmm {

CastStep cast_step(const raggedmm_cast_args& args, CallMemory& memory);

// The step has no table of blocks yet.
struct ColumnsRequest {
  CastStep step;
  Request groups;
  int32_t* padded_ends;
};

ColumnsRequest validate(const raggedmm_columns_args& args, CallMemory& memory);

}  // namespace raggedmm
