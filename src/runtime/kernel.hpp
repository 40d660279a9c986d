// What the host needs to launch a kernel.
#pragma once

namespace raggedmm::runtime {

struct Kernel {
  const void* function = nullptr;
  int threads = 0;
  int shared_bytes = 0;
  int cluster_size = 1;
};

// The kernel of kVariants[kIndex]. Each is defined in a translation unit of its own, by instantiate.cuh.
template <int kIndex>
Kernel variant_kernel();

}  // namespace raggedmm::runtime
