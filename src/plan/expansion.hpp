// Without an MMA for MX or NVFP4, such a `left` is first expanded to BF16, which is exact, but for its global
// scale.
#pragma once

#include "core/request.hpp"

namespace raggedmm::plan {

bool must_expand_left(const Request& request);
Extents extents_of_left(const Problem& problem);

}  // namespace raggedmm::plan
