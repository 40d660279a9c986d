// Blackwell's tensor memory, and the MMAs that sum into it. kGroup is 2 if a pair of blocks works as one.
//
// One thread issues copies, MMAs and commits. They take a predicate, so that a whole warp can run the code
// round them, in its uniform registers.
#pragma once

#include <cstdint>

#include "core/format.hpp"
#include "kernels/isa/mbarrier.cuh"
#include "kernels/isa/wgmma_operands.cuh"

namespace raggedmm::isa {

// It has one of 128 lanes above bit 16, and one of 512 columns below.
using TensorAddress = uint32_t;

// By a whole warp, and the same one in both blocks of a pair.
template <int kGroup, uint32_t kColumns>
RAGGEDMM_DEVICE void allocate_tensor_memory(TensorAddress& slot_in_shared) {
  asm volatile(
      "tcgen05.alloc.cta_group::%1.sync.aligned.shared::cta.b32 [%0], %2;"
      "tcgen05.relinquish_alloc_permit.cta_group::%1.sync.aligned;" ::"r"(shared_address(&slot_in_shared)),
      "n"(kGroup), "n"(kColumns)
      : "memory");
}

template <int kGroup, uint32_t kColumns>
RAGGEDMM_DEVICE void free_tensor_memory(TensorAddress start) {
  asm volatile("tcgen05.dealloc.cta_group::%1.sync.aligned.b32 %0, %2;" ::"r"(start), "n"(kGroup),
               "n"(kColumns)
               : "memory");
}

// These go round any barrier that hands tensor memory from one thread to another.
RAGGEDMM_DEVICE void fence_tensors_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
RAGGEDMM_DEVICE void fence_tensors_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// Copies an atom of scales into four columns.
template <int kGroup>
RAGGEDMM_DEVICE void copy_scales(TensorAddress to, uint64_t from, bool issues) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; @p tcgen05.cp.cta_group::%3.32x128b.warpx4 [%0], %1;}" ::"r"(to),
      "l"(from), "r"(issues ? 1 : 0), "n"(kGroup)
      : "memory");
}

struct TensorMma {
  TensorAddress d;
  uint64_t a, b;
  uint32_t instruction;
  bool adds;  // or else it overwrites d
  TensorAddress a_scales = 0, b_scales = 0;
};

// clang-format off
#define RAGGEDMM_TENSOR_MMA(KIND, SCALES)                                                                    \
  asm volatile("{.reg .pred p, adds; setp.ne.b32 p, %7, 0; setp.ne.b32 adds, %4, 0;"                         \
               "@p tcgen05.mma.cta_group::%8.kind::" KIND " [%0], %1, %2, %3, " SCALES "adds;}"              \
               :: "r"(mma.d), "l"(mma.a), "l"(mma.b), "r"(mma.instruction), "r"(mma.adds ? 1 : 0),           \
                  "r"(mma.a_scales), "r"(mma.b_scales), "r"(issues ? 1 : 0), "n"(kGroup)                     \
               : "memory")
// clang-format on

// Without a format, the operands are 16-bit and have no scales.
template <int kGroup, Format kFormat>
RAGGEDMM_DEVICE void tensor_mma(const TensorMma& mma, bool issues) {
  if constexpr (kFormat == Format::kNone) RAGGEDMM_TENSOR_MMA("f16", "");
  if constexpr (kFormat == Format::kMxFp8)
    RAGGEDMM_TENSOR_MMA("mxf8f6f4.block_scale.block32", "[%5], [%6], ");
  if constexpr (kFormat == Format::kMxFp4) RAGGEDMM_TENSOR_MMA("mxf4.block_scale.block32", "[%5], [%6], ");
  if constexpr (kFormat == Format::kNvFp4)
    RAGGEDMM_TENSOR_MMA("mxf4nvf4.block_scale.block16", "[%5], [%6], ");
}

#undef RAGGEDMM_TENSOR_MMA

// Arrives on `barrier` in each block of the group, once all that this thread has issued is done.
template <int kGroup>
RAGGEDMM_DEVICE void commit_tensor_work(Barrier& barrier, bool issues) {
  if constexpr (kGroup == 1) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0;"
        "@p tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];}" ::"r"(
            shared_address(&barrier)),
        "r"(issues ? 1 : 0)
        : "memory");
  } else {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0;"
        "@p tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], "
        "%2;}" ::"r"(shared_address(&barrier)),
        "r"(issues ? 1 : 0), "h"(uint16_t{0b11})
        : "memory");
  }
}

// A warp reads 16 lanes of its own 32 by 64 columns, into registers laid out as wgmma's.
RAGGEDMM_DEVICE void start_tensor_load(float (&d)[32], TensorAddress from) {
  // clang-format off
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x8.b32 {" RAGGEDMM_NAMES_64 "}, [%32];"
               : RAGGEDMM_SUMS_64 : "r"(from) : "memory");
  // clang-format on
}

RAGGEDMM_DEVICE void wait_for_tensor_load(float (&d)[32]) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" : RAGGEDMM_SUMS_64::"memory");
}

}  // namespace raggedmm::isa
