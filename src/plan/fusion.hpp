// What the layer's products take on beside multiplying. Their `left` need not be set yet.
#pragma once

#include "core/request.hpp"
#include "raggedmm/raggedmm.h"

namespace raggedmm::plan {

// Whether a product runs its `step` in its epilogue.
bool fuses(const Request& request, raggedmm_fusion wish);

// Whether such a product gathers its own rows.
bool gathers(const Request& request, raggedmm_fusion wish);

}  // namespace raggedmm::plan
