// The grouped products' arguments, checked and restated as a Request.
#pragma once

#include "core/request.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/workspace.hpp"

namespace raggedmm {

// Checks everything that the host can see, but for the workspace's size.
Request validate(const raggedmm_grouped_mm_args& args, CallMemory& memory);
Request validate(const raggedmm_grouped_mm_list_args& args, CallMemory& memory);

// What these and the layer have in common.
raggedmm_tuning checked_tuning(const raggedmm_tuning* pointer);
// Checks offs or counts, whichever is given, against the problem's shape, and sets its sizes.
Argument read_sizes(const raggedmm_tensor* offs, const raggedmm_tensor* counts, const Argument& rows,
                    Request& request);

}  // namespace raggedmm
