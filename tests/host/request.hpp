// Validation alone, for tests of the planner.
#pragma once

#include "validate/product.hpp"

namespace raggedmm {

// For a call without lists, whose tables would not outlive this.
inline Request request_of(const raggedmm_grouped_mm_args& args) {
  CallMemory memory;
  return validate(args, memory);
}

}  // namespace raggedmm
