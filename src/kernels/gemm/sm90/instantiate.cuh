// Compiled once for each Hopper line of the table of variants, with RAGGEDMM_VARIANT as its index.
#pragma once

#include "kernels/gemm/sm90/gemm_kernel.cuh"
#include "kernels/gemm/variants.hpp"
#include "kernels/kernel.hpp"

namespace raggedmm {

template <int kIndex>
Kernel variant_kernel() {
  using Config = sm90::Config<kVariants[kIndex].geometry>;
  return {kVariants[kIndex].name, reinterpret_cast<const void*>(&sm90::gemm_kernel<Config>), Config::kThreads,
          sizeof(typename Config::Shared), Config::kClusterSize};
}

template Kernel variant_kernel<RAGGEDMM_VARIANT>();

}  // namespace raggedmm
