// CUDA's keywords, which mean nothing on a CPU.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
// NOLINTEND(bugprone-reserved-identifier)
