// Hopper's asynchronous warpgroup MMA: d[64 x N] += a[64 x 16] * b[16 x N], with a and b in shared memory.
//
// Register i of lane l in warp w of the warpgroup holds
//   d[16 w + l / 4 + 8 (i / 2 % 2)][8 (i / 4) + 2 (l % 4) + i % 2].
#pragma once

#include <cstdint>

#include "core/dtype.hpp"
#include "kernels/isa/threads.cuh"
#include "kernels/isa/wgmma_operands.cuh"

namespace raggedmm::isa {

RAGGEDMM_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
RAGGEDMM_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
RAGGEDMM_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the accumulators across this point.
template <int kCount>
RAGGEDMM_DEVICE void pin(float (&d)[kCount]) {
#pragma unroll
  for (float& value : d) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
RAGGEDMM_DEVICE void pin(uint32_t (&a)[kCount]) {
#pragma unroll
  for (uint32_t& value : a) asm volatile("" : "+r"(value)::"memory");
}

// clang-format off
#define RAGGEDMM_WGMMA_ASM(TYPE, N, A, B, TRANSPOSE_A, TRANSPOSE_B, ...)                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" RAGGEDMM_NAMES_##N "}, " \
               "%" #A ", %" #B ", 1, 1, 1, %" #TRANSPOSE_A ", %" #TRANSPOSE_B ";"                            \
               : RAGGEDMM_SUMS_##N                                                                           \
               : "l"(a), "l"(b), "n"(kTransposeA ? 1 : 0), "n"(kTransposeB ? 1 : 0))

#define RAGGEDMM_WGMMA_CASE(N, ...)                                                                          \
  if constexpr (2 * kCount == (N) && kDType == DType::kBFloat16) RAGGEDMM_WGMMA_ASM("bf16", N, __VA_ARGS__); \
  if constexpr (2 * kCount == (N) && kDType == DType::kFloat16) RAGGEDMM_WGMMA_ASM("f16", N, __VA_ARGS__);

#define RAGGEDMM_E4M3_CASE(N, A, B, ADDS, ...)                                                               \
  if constexpr (2 * kCount == (N))                                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" RAGGEDMM_NAMES_##N "}, "       \
                 "%" #A ", %" #B ", %" #ADDS ", 1, 1;"                                                       \
                 : RAGGEDMM_SUMS_##N                                                                         \
                 : "l"(a), "l"(b), "n"(kAdds ? 1 : 0));

#define RAGGEDMM_FROM_REGISTERS_ASM(TYPES, TAIL, N, A0, A1, A2, A3, B, ADDS)                                 \
  if constexpr (2 * kCount == (N))                                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" RAGGEDMM_NAMES_##N "}, "                  \
                 "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", %" #ADDS ", 1, 1" TAIL                  \
                 : RAGGEDMM_SUMS_##N                                                                         \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdds ? 1 : 0));

#define RAGGEDMM_BF16_FROM_REGISTERS_CASE(...) RAGGEDMM_FROM_REGISTERS_ASM("k16.f32.bf16.bf16", ", 0;", __VA_ARGS__)
#define RAGGEDMM_FP16_FROM_REGISTERS_CASE(...) RAGGEDMM_FROM_REGISTERS_ASM("k16.f32.f16.f16", ", 0;", __VA_ARGS__)
#define RAGGEDMM_E4M3_FROM_REGISTERS_CASE(...) RAGGEDMM_FROM_REGISTERS_ASM("k32.f32.e4m3.e4m3", ";", __VA_ARGS__)
// clang-format on

// N is twice the number of accumulators. An operand is K-major unless transposed.
template <DType kDType, bool kTransposeA, bool kTransposeB, int kCount>
RAGGEDMM_DEVICE void wgmma(float (&d)[kCount], uint64_t a, uint64_t b) {
  static_assert(kCount % 8 == 0 && kCount <= 128 && size_of(kDType) == 2);
  RAGGEDMM_FOR_EACH_WGMMA_WIDTH(RAGGEDMM_WGMMA_CASE)
}

// With 32 elements of the reduction, and K-major operands. Unless it adds, it overwrites d.
template <bool kAdds, int kCount>
RAGGEDMM_DEVICE void wgmma_e4m3(float (&d)[kCount], uint64_t a, uint64_t b) {
  RAGGEDMM_FOR_EACH_WGMMA_WIDTH(RAGGEDMM_E4M3_CASE)
}

// Register i of a holds a[16 w + l / 4 + 8 (i % 2)][8 (i / 2) + 2 (l % 4)] and the next element.
template <DType kDType, bool kAdds, int kCount>
RAGGEDMM_DEVICE void wgmma_from_registers(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b) {
  if constexpr (kDType == DType::kBFloat16) {
    RAGGEDMM_FOR_EACH_WGMMA_WIDTH(RAGGEDMM_BF16_FROM_REGISTERS_CASE)
  } else {
    RAGGEDMM_FOR_EACH_WGMMA_WIDTH(RAGGEDMM_FP16_FROM_REGISTERS_CASE)
  }
}

// Register i of a holds a[16 w + l / 4 + 8 (i % 2)][16 (i / 2) + 4 (l % 4)] and the next three elements.
template <bool kAdds, int kCount>
RAGGEDMM_DEVICE void wgmma_e4m3(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b) {
  RAGGEDMM_FOR_EACH_WGMMA_WIDTH(RAGGEDMM_E4M3_FROM_REGISTERS_CASE)
}

#undef RAGGEDMM_E4M3_FROM_REGISTERS_CASE
#undef RAGGEDMM_FROM_REGISTERS_ASM
#undef RAGGEDMM_FP16_FROM_REGISTERS_CASE
#undef RAGGEDMM_BF16_FROM_REGISTERS_CASE
#undef RAGGEDMM_E4M3_CASE
#undef RAGGEDMM_WGMMA_CASE
#undef RAGGEDMM_WGMMA_ASM

}  // namespace raggedmm::isa
