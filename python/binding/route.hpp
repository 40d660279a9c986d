// The router's slots, which the whole block has too.
#pragma once

#include "call.hpp"

namespace raggedmm::binding {

// All but `x` and the stream.
raggedmm_route_args route_args_of(Call& call);

}  // namespace raggedmm::binding
