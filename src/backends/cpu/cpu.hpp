// The CPU back end. It is also the plainest statement of what every back end computes.
#pragma once

#include "backends/step.hpp"

namespace raggedmm::cpu {

void run(const Steps& steps, const Stream& unused);

}  // namespace raggedmm::cpu
