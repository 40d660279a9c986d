// Without an MMA for MX or NVFP4, such a `left` is first expanded to BF16, which is exact, but for its global
// scale.
#pragma once

#include "core/request.hpp"

namespace raggedmm::plan {

bool must_expand_left(const Request& request);
Extents extents_of_left(const Problem& problem);

// Makes the request take the result, and returns the step that writes it.
DequantizeStep expand_left(Request& request, const Matrix& expanded);

}  // namespace raggedmm::plan
