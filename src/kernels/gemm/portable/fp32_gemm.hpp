// The FP32 grouped GEMM: plain multiply-adds, on any strides. It is there to be right, not to be fast.
#pragma once

namespace raggedmm::portable {

inline constexpr int kFp32Side = 64;
inline constexpr int kFp32Depth = 16;
inline constexpr int kFp32Threads = 256;
inline constexpr int kFp32SharedBytes = sizeof(float) * 2 * kFp32Depth * (kFp32Side + 1);

const void* fp32_gemm_kernel();

}  // namespace raggedmm::portable
