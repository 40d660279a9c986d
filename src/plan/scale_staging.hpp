// How much of each column's scales a stage holds, in the kernels that stage them.
#pragma once

#include <cstdint>

#include "core/request.hpp"
#include "kernels/gemm/pipeline/geometry.hpp"

namespace raggedmm::plan {

pipeline::ScaleStaging scale_staging_of(const Request& request, int32_t stage_depth);

}  // namespace raggedmm::plan
