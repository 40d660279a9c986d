// The instructions behind raggedmm/tensor_map.cuh, one function for each. Use that header, not this one.
#pragma once

#include <cstdint>

#if defined(__CUDA_ARCH__) && \
    (__CUDA_ARCH__ < 900 || !(defined(__CUDA_ARCH_FAMILY_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)))
#error \
    "Updating a tensor map needs Hopper or later, and a target such as -gencode=arch=compute_90a,code=sm_90a"
#endif

namespace raggedmm::isa {

__device__ __forceinline__ uint64_t linear_block_index() {
  return (uint64_t{blockIdx.z} * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
}

__device__ __forceinline__ void replace_address(const void* map, const void* address) {
  asm volatile("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;" ::"l"(map), "l"(address)
               : "memory");
}

template <int kIndex>
__device__ __forceinline__ void replace_extent(const void* map, uint32_t elements) {
  asm volatile("tensormap.replace.tile.global_dim.global.b1024.b32 [%0], %1, %2;" ::"l"(map), "n"(kIndex),
               "r"(elements)
               : "memory");
}

template <int kIndex>
__device__ __forceinline__ void replace_stride(const void* map, uint64_t bytes) {
  asm volatile("tensormap.replace.tile.global_stride.global.b1024.b64 [%0], %1, %2;" ::"l"(map), "n"(kIndex),
               "l"(bytes)
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once all but the latest kPending groups of this thread's copies have read their map and source.
template <int kPending>
__device__ __forceinline__ void wait_for_copy_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void fence_block() { asm volatile("fence.acq_rel.cta;" ::: "memory"); }

__device__ __forceinline__ void release_tensor_maps() {
  asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
}

__device__ __forceinline__ void acquire_tensor_map(const void* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}

}  // namespace raggedmm::isa
