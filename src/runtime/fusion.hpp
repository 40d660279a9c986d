// What the layer's products can fuse on a GPU, and what they should.
#pragma once

#include "core/request.hpp"

namespace raggedmm::runtime {

// Whether a kernel can do what the request fuses, given a readable `left`.
bool can_fuse(const Request& request);

// Whether that kernel should gather its rows itself.
bool is_worth_gathering(const Request& request);

}  // namespace raggedmm::runtime
