// Compiled once for each portable line of the table of variants, with RAGGEDMM_VARIANT as its index.
#pragma once

#include "kernels/gemm/portable/fp32_gemm.hpp"
#include "kernels/gemm/portable/mma_kernel.cuh"
#include "kernels/gemm/variants.hpp"
#include "kernels/kernel.hpp"

namespace raggedmm {

template <int kIndex>
Kernel variant_kernel() {
  constexpr portable::Geometry kGeometry = kVariants[kIndex].portable;
  if constexpr (kGeometry.is_fp32()) {
    static_assert(kGeometry.max_rows == portable::kFp32Side);
    return {kVariants[kIndex].name, portable::fp32_gemm_kernel(), portable::kFp32Threads,
            portable::kFp32SharedBytes};
  } else {
    using Config = portable::Config<kGeometry>;
    return {kVariants[kIndex].name, reinterpret_cast<const void*>(&portable::mma_kernel<Config>),
            portable::kThreads, sizeof(typename Config::Shared)};
  }
}

template Kernel variant_kernel<RAGGEDMM_VARIANT>();

}  // namespace raggedmm
