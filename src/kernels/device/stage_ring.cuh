// The pipeline between the thread that loads operands and the warps that multiply them.
//
// Stages differ in size, as tiles differ in height, so they are cut one after another from a circular pool:
//
//   | 48 KB, tall tile | 48 KB | 20 KB, short tile | 20 KB | 20 KB | 20 KB | (unused) |
//
// A short tile streams weights and needs many loads in flight, and in this way it gets them. Both ends, in
// every block of the cluster, see the same sizes in the same order, and so agree on the offsets.
#pragma once

#include <cstdint>

#include "kernels/device/cluster.cuh"
#include "kernels/device/pipeline_state.cuh"
#include "kernels/isa/mbarrier.cuh"

namespace raggedmm::device {

template <uint32_t kPoolBytes, int kClusterSize, int kConsumerWarps, int kMaxProducers>
class StageRing {
 public:
  static constexpr uint32_t kSlots = 16;  // more than the pool has stages of any size

  struct Slot {
    isa::Barrier full;
    isa::Barrier empty;
    uint32_t bytes_held[kMaxProducers];  // each producer's own record
  };

  struct Barriers {
    Slot slots[kSlots];

    RAGGEDMM_DEVICE void init(int producer_threads) {
#pragma unroll
      for (Slot& slot : slots) {
        isa::init(slot.full, producer_threads);
        isa::init(slot.empty, kConsumerWarps * kClusterSize);
      }
    }
  };

  struct Stage {
    uint32_t offset;  // in the pool
    isa::Barrier& full;
  };

  // One thread, or a warp in step. Every producer acquires every stage, and fills its own part.
  class Producer {
   public:
    RAGGEDMM_DEVICE Producer(Barriers& barriers, int index) : slots_(barriers.slots), index_(index) {}

    // Waits until the whole cluster has finished with the next `bytes` of the pool: at most half of it.
    RAGGEDMM_DEVICE Stage acquire(uint32_t bytes) {
      const bool fits = end_ + bytes <= kPoolBytes;
      const uint32_t offset = fits ? end_ : 0;
      const uint32_t held = bytes + (fits ? 0 : kPoolBytes - end_);
#pragma unroll 1
      for (free_bytes_ -= static_cast<int32_t>(held); free_bytes_ < 0 || uses_half_of_the_slots();
           ++oldest_.count) {
        Slot& oldest = slots_[oldest_.slot()];
        free_bytes_ += static_cast<int32_t>(oldest.bytes_held[index_]);
        isa::wait(oldest.empty, oldest_.parity());
      }
      Slot& own = slots_[next_.slot()];
      own.bytes_held[index_] = held;
      end_ = offset + bytes;
      ++next_.count;
      return {offset, own.full};
    }

   private:
    // The other block's consumers can lead this block's by as many stages as are in flight. With at most half
    // of the slots in flight, they never arrive at a barrier whose last phase this producer has yet to see.
    [[nodiscard]] RAGGEDMM_DEVICE bool uses_half_of_the_slots() const {
      return kClusterSize > 1 && next_.count - oldest_.count >= kSlots / 2;
    }

    Slot* slots_;
    int index_;
    PipelineState<kSlots> next_;
    PipelineState<kSlots> oldest_;
    uint32_t end_ = 0;
    int32_t free_bytes_ = kPoolBytes;
  };

  // Whole warps.
  class Consumer {
   public:
    explicit RAGGEDMM_DEVICE Consumer(Barriers& barriers) : slots_(barriers.slots) {}

    // Waits for the next stage's loads, and returns its offset in the pool.
    RAGGEDMM_DEVICE uint32_t wait(uint32_t bytes, bool is_known_full = false) {
      const uint32_t offset = next_offset(bytes);
      if (!is_known_full) wait_for_next();
      end_ = offset + bytes;
      ++next_.count;
      return offset;
    }

    // These two leave the ring where it is.
    [[nodiscard]] RAGGEDMM_DEVICE uint32_t next_offset(uint32_t bytes) const {
      return end_ + bytes <= kPoolBytes ? end_ : 0;
    }
    RAGGEDMM_DEVICE void wait_for_next() const { isa::wait(slots_[next_.slot()].full, next_.parity()); }

    // Whether that stage is full, if it `asks`. A barrier answers slowly while MMAs run, so it pays to ask
    // early.
    [[nodiscard]] RAGGEDMM_DEVICE bool try_next(bool asks) const {
      return isa::try_wait(slots_[next_.slot()].full, next_.parity(), asks);
    }

    // The latest stage waited for has age 0.
    template <uint32_t kAge>
    [[nodiscard]] RAGGEDMM_DEVICE Slot& slot() const {
      return slots_[state<kAge>().slot()];
    }

    template <uint32_t kAge>
    RAGGEDMM_DEVICE void release() {
      release(slot<kAge>());
    }

    static RAGGEDMM_DEVICE void release(Slot& own) {
      const int lane = isa::lane_index();
      Cluster<kClusterSize>::arrive(own.empty, lane % kClusterSize, lane < kClusterSize);
    }

    // It returns at once for a stage before the first.
    template <uint32_t kAge>
    RAGGEDMM_DEVICE void wait_until_released() const {
      isa::wait(slot<kAge>().empty, state<kAge>().parity());
    }

   private:
    template <uint32_t kAge>
    [[nodiscard]] RAGGEDMM_DEVICE PipelineState<kSlots> state() const {
      return {next_.count - 1 - kAge};
    }

    Slot* slots_;
    PipelineState<kSlots> next_;
    uint32_t end_ = 0;
  };
};

}  // namespace raggedmm::device
