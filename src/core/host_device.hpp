// Small helpers that host and device code share.
#pragma once

#ifdef __CUDACC__
#define RAGGEDMM_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define RAGGEDMM_HOST_DEVICE inline
#endif

namespace raggedmm {

template <class T>
RAGGEDMM_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;  // NOLINT(clang-analyzer-core.DivideZero): it imagines empty tiles
}

template <class T>
RAGGEDMM_HOST_DEVICE constexpr T round_up(T value, T step) {
  return ceil_div(value, step) * step;
}

}  // namespace raggedmm
