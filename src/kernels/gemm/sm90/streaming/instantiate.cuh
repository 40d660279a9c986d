// Compiled once for each streaming line of the table of variants, with RAGGEDMM_VARIANT as its index.
#pragma once

#include "kernels/gemm/sm90/streaming/gemm_kernel.cuh"
#include "kernels/gemm/variants.hpp"
#include "kernels/kernel.hpp"

namespace raggedmm {

template <int kIndex>
Kernel variant_kernel() {
  using Config = streaming::Config<kVariants[kIndex].streaming>;
  return {kVariants[kIndex].name, reinterpret_cast<const void*>(&streaming::gemm_kernel<Config>),
          streaming::kThreads, sizeof(typename Config::Shared)};
}

template Kernel variant_kernel<RAGGEDMM_VARIANT>();

}  // namespace raggedmm
