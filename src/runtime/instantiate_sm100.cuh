// Compiled once for each Blackwell line of the table of variants, with RAGGEDMM_VARIANT as its index.
#pragma once

#include "runtime/kernel.hpp"
#include "runtime/variants.hpp"
#include "sm100/gemm_kernel.cuh"

namespace raggedmm::runtime {

template <int kIndex>
Kernel variant_kernel() {
  using Config = sm100::Config<kVariants[kIndex].geometry>;
  return {kVariants[kIndex].name, reinterpret_cast<const void*>(&sm100::gemm_kernel<Config>),
          Config::kThreads, sizeof(typename Config::Shared), Config::kClusterSize};
}

template Kernel variant_kernel<RAGGEDMM_VARIANT>();

}  // namespace raggedmm::runtime
