// Tensor maps (TMA descriptors) that a kernel can point at other tensors. It needs nothing else of raggedmm.
//
//   __global__ void kernel(const __grid_constant__ tma::ConstantMap pattern, tma::Slots<1> slots, ...) {
//     tma::MutableMap map(pattern, slots, 0);                    // by the one thread that issues the copies
//     map.update(tma::Address{next}, tma::Extent<1>{rows});      // then copy through map.get()
//
// The hardware does not check new values. An address or a stride must be a multiple of 16 bytes, a stride
// under 2^40, and an extent at least 1. examples/pack_rows.cu is a whole kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "raggedmm/isa/tensor_map.cuh"

namespace raggedmm::tma {

// A map that the host encoded: it has the layout of CUtensorMap. As a kernel parameter it cannot change.
struct alignas(128) ConstantMap {
  uint64_t words[16];

  [[nodiscard]] __device__ const void* get() const { return this; }
};

// The fields that can change. Dimensions count from the innermost, whose stride is fixed.
struct Address {
  const void* value;
  __device__ void write_to(const void* map) const { isa::replace_address(map, value); }
};

template <int kDimension>
struct Extent {
  static_assert(kDimension >= 0 && kDimension < 5, "a map has at most five dimensions");
  uint32_t elements;
  __device__ void write_to(const void* map) const { isa::replace_extent<kDimension>(map, elements); }
};

template <int kDimension>
struct Stride {
  static_assert(kDimension >= 1 && kDimension < 5, "only dimensions 1 to 4 have a stride");
  uint64_t bytes;
  __device__ void write_to(const void* map) const { isa::replace_stride<kDimension - 1>(map, bytes); }
};

// Room for kPerBlock maps for every block of a grid, however large. Blocks share no slot, so none sees
// another's update. Launches that can run at the same time need separate memory.
template <int kPerBlock>
struct Slots {
  void* memory;  // global, aligned to 128 bytes; it need not be initialised

  static constexpr size_t bytes_for(size_t blocks) { return blocks * kPerBlock * sizeof(ConstantMap); }

  // This block's slot. `index` is under kPerBlock.
  [[nodiscard]] __device__ ConstantMap* own(int index) const {
    return static_cast<ConstantMap*>(memory) + isa::linear_block_index() * kPerBlock + index;
  }
};

// A map in one of this block's slots, which one thread makes and updates. That thread may use it at once, and
// the block's other threads after a barrier. Their copies through it must be done before the next update.
class MutableMap {
 public:
  MutableMap() = default;  // of no slot, until one is assigned

  // Copies `pattern` into a slot that is not in use, and changes the fields given.
  template <int kPerBlock, class... Fields>
  __device__ MutableMap(const ConstantMap& pattern, Slots<kPerBlock> slots, int index,
                        const Fields&... fields)
      : slot_(slots.own(index)) {
    *slot_ = pattern;
    change(fields...);
  }

  // Changes the fields given, and no others. It first waits until this thread's loads and stores have read
  // the map, which also commits their bulk group.
  template <class... Fields>
  __device__ void update(const Fields&... fields) {
    drain();
    change(fields...);
  }

  // What a TMA instruction takes.
  [[nodiscard]] __device__ const void* get() const { return slot_; }

 private:
  static __device__ void drain() {
    isa::commit_copies();
    isa::wait_for_copy_reads<0>();
    isa::fence_block();  // without it, ptxas 13.0 moves a write to the map above the wait
  }

  template <class... Fields>
  __device__ void change(const Fields&... fields) {
    (fields.write_to(slot_), ...);
    isa::release_tensor_maps();
    isa::acquire_tensor_map(slot_);
    drain();  // the acquire only queues an invalidation, which other threads' copies must not overtake
  }

  ConstantMap* slot_ = nullptr;
};

}  // namespace raggedmm::tma
