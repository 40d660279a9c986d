// Compiled once for each line of the table of variants, with RAGGEDMM_VARIANT as its index.
#pragma once

#include "portable/fp32_gemm.hpp"
#include "runtime/kernel.hpp"
#include "runtime/variants.hpp"
#include "sm90/gemm_kernel.cuh"

namespace raggedmm::runtime {

template <int kIndex>
Kernel variant_kernel() {
  if constexpr (kVariants[kIndex].is_fp32()) {
    return {portable::fp32_gemm_kernel(), portable::kFp32Threads, portable::kFp32SharedBytes};
  } else {
    using Config = sm90::Config<kVariants[kIndex].geometry>;
    return {reinterpret_cast<const void*>(&sm90::gemm_kernel<Config>), Config::kThreads,
            sizeof(typename Config::Shared), Config::kClusterSize};
  }
}

template Kernel variant_kernel<RAGGEDMM_VARIANT>();

}  // namespace raggedmm::runtime
