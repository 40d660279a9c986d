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

#include "device/cluster.cuh"
#include "isa/mbarrier.cuh"

namespace raggedmm::device {

template <uint32_t kPoolBytes, int kClusterSize, int kConsumerWarps, int kMaxProducers>
class StageRing {
 public:
  static constexpr uint32_t kSlots = 16;

  struct Barriers {
    isa::Barrier full[kSlots];
    isa::Barrier empty[kSlots];
    uint32_t bytes_held[kMaxProducers][kSlots];  // each producer's own record

    RAGGEDMM_DEVICE void init(uint32_t thread, int producer_threads) {
      if (thread >= kSlots) return;
      isa::init(full[thread], producer_threads);
      isa::init(empty[thread], kConsumerWarps * kClusterSize);
    }
  };

  using Ticket = Turn<kSlots>;

  struct Stage {
    uint32_t offset;  // in the pool
    uint32_t slot;
  };

  // One thread, or a warp in step. Every producer acquires every stage, and fills its own part.
  class Producer {
   public:
    RAGGEDMM_DEVICE Producer(Barriers& barriers, int index)
        : barriers_(barriers), bytes_held_(barriers.bytes_held[index]) {}

    // Waits until the whole cluster has finished with the next `bytes` of the pool: at most half of it.
    RAGGEDMM_DEVICE Stage acquire(uint32_t bytes) {
      const uint32_t offset = place(end_, bytes);
      const uint32_t held = bytes + (offset == end_ ? 0 : kPoolBytes - end_);
      for (; free_bytes_ < held || next_.count - oldest_.count == kSlots; ++oldest_.count) {
        free_bytes_ += bytes_held_[oldest_.slot()];
        isa::wait(barriers_.empty[oldest_.slot()], oldest_.parity());
      }
      const Stage stage{offset, next_.slot()};
      bytes_held_[stage.slot] = held;
      free_bytes_ -= held;
      end_ = offset + bytes;
      ++next_.count;
      return stage;
    }

   private:
    Barriers& barriers_;
    uint32_t* bytes_held_;
    Turn<kSlots> next_;
    Turn<kSlots> oldest_;
    uint32_t end_ = 0;
    uint32_t free_bytes_ = kPoolBytes;
  };

  // Whole warps.
  class Consumer {
   public:
    explicit RAGGEDMM_DEVICE Consumer(Barriers& barriers) : barriers_(barriers) {}

    // Waits for the next stage's loads, and returns its offset in the pool.
    RAGGEDMM_DEVICE uint32_t wait(uint32_t bytes) {
      const uint32_t offset = place(end_, bytes);
      isa::wait(barriers_.full[next_.slot()], next_.parity());
      end_ = offset + bytes;
      ++next_.count;
      return offset;
    }

    // Gives back the latest stage waited for (0), or the one before it (1).
    template <uint32_t kAge>
    RAGGEDMM_DEVICE void release() {
      release({next_.count - 1 - kAge});
    }

    // For a stage that is kept longer.
    [[nodiscard]] RAGGEDMM_DEVICE Ticket latest() const { return {next_.count - 1}; }
    RAGGEDMM_DEVICE void release(Ticket ticket) {
      const int lane = isa::lane_index();
      Cluster<kClusterSize>::arrive(barriers_.empty[ticket.slot()], lane % kClusterSize, lane < kClusterSize);
    }

   private:
    Barriers& barriers_;
    Turn<kSlots> next_;
    uint32_t end_ = 0;
  };

 private:
  static RAGGEDMM_DEVICE uint32_t place(uint32_t previous_end, uint32_t bytes) {
    return previous_end + bytes <= kPoolBytes ? previous_end : 0;
  }
};

}  // namespace raggedmm::device
