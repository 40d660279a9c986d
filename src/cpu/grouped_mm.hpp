// The CPU back end. It is also the plainest statement of what every back end computes.
#pragma once

#include "core/problem.hpp"
#include "core/quantized.hpp"

namespace raggedmm::cpu {

void grouped_mm(const Problem& problem, const OperandScales& scales);

}  // namespace raggedmm::cpu
