// The FP32 grouped GEMM: plain multiply-adds, on any strides. It is there to be right, not to be fast.
#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "core/schedule.hpp"

namespace raggedmm::portable {

inline constexpr int kFp32Side = 64;
inline constexpr int kFp32Depth = 16;
inline constexpr int kFp32Threads = 256;
inline constexpr int kFp32BlocksPerSm = 2;
inline constexpr int kFp32SharedBytes = sizeof(float) * 2 * kFp32Depth * (kFp32Side + 1);

struct Fp32Params {
  Problem problem;
  TileShape tile_shape;
  uint32_t* error_word;
};

const void* fp32_gemm_kernel();

}  // namespace raggedmm::portable
