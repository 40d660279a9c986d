// A block's place in a cluster of kSize. With kSize 1, everything here is plain block code.
#pragma once

#include "kernels/isa/mbarrier.cuh"
#include "kernels/isa/threads.cuh"

namespace raggedmm::device {

template <int kSize>
struct Cluster {
  static RAGGEDMM_DEVICE int rank() { return static_cast<int>(unsigned_block() % kSize); }
  static RAGGEDMM_DEVICE int index() { return static_cast<int>(unsigned_block() / kSize); }
  static RAGGEDMM_DEVICE int count() { return isa::block_count() / kSize; }

  static RAGGEDMM_DEVICE void arrive(isa::Barrier& barrier, int rank, bool arrives) {
    if constexpr (kSize == 1) {
      isa::arrive(barrier, arrives);
    } else {
      isa::arrive_in_block(barrier, rank, arrives);
    }
  }

  // After this, any block may use any block's barriers.
  static RAGGEDMM_DEVICE void publish_barriers() {
    isa::fence_barrier_init();
    if constexpr (kSize == 1) {
      isa::sync_block();
    } else {
      isa::sync_cluster_relaxed();
    }
  }

  static RAGGEDMM_DEVICE void sync() { kSize == 1 ? isa::sync_block() : isa::sync_cluster(); }

  // A block must not exit while another may still arrive on its barriers.
  static RAGGEDMM_DEVICE void leave() {
    if constexpr (kSize > 1) isa::sync_cluster();
  }

 private:
  static RAGGEDMM_DEVICE uint32_t unsigned_block() { return static_cast<uint32_t>(isa::block_index()); }
};

}  // namespace raggedmm::device
