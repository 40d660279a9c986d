// What the host needs to launch a kernel.
#pragma once

#include <cstdint>

namespace raggedmm {

inline constexpr int64_t kMaxBlocks = 1 << 22;  // of a grid, so that its threads are numbered in 32 bits

struct Kernel {
  const char* name = nullptr;
  const void* function = nullptr;
  int threads = 0;
  int shared_bytes = 0;
  int cluster_size = 1;
};

// The kernel of kVariants[kIndex]. Each is defined in a translation unit of its own, by an instantiate.cuh.
template <int kIndex>
Kernel variant_kernel();

}  // namespace raggedmm
