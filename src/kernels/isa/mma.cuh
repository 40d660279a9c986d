// The warp's MMA of every GPU from sm_80 on: d[16 x 8] += a[16 x 16] * b[16 x 8].
//
// Register i of lane l holds d[l / 4 + 8 (i / 2)][2 (l % 4) + i % 2].
#pragma once

#include <cstdint>

#include "core/dtype.hpp"
#include "kernels/isa/threads.cuh"

namespace raggedmm::isa {

// clang-format off
#define RAGGEDMM_MMA(TYPE)                                                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                                         \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                      \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
// clang-format on

template <DType kDType>
RAGGEDMM_DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t* b) {
  if constexpr (kDType == DType::kBFloat16) RAGGEDMM_MMA("bf16");
  if constexpr (kDType == DType::kFloat16) RAGGEDMM_MMA("f16");
}

#undef RAGGEDMM_MMA

}  // namespace raggedmm::isa
