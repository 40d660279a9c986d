// Hands tiles from the cluster's one scheduler warp to every other warp, so that they cannot disagree.
#pragma once

#include <cstdint>

#include "core/schedule.hpp"
#include "kernels/device/cluster.cuh"
#include "kernels/device/pipeline_state.cuh"
#include "kernels/isa/mbarrier.cuh"

namespace raggedmm::device {

// A tile of no rows ends the queue.
template <int kClusterSize>
class TileQueue {
 public:
  static constexpr uint32_t kSlots = 4;
  static constexpr int kWords = 8;

  struct Storage {
    alignas(16) int32_t tiles[kSlots][kWords];
    isa::Barrier full[kSlots];
    isa::Barrier empty[kSlots];  // used in the scheduler's block only

    // A block's readers are warps or single threads.
    RAGGEDMM_DEVICE void init(int readers) {
      isa::init(full, 1);
      isa::init(empty, readers * kClusterSize);
    }
  };

  explicit RAGGEDMM_DEVICE TileQueue(Storage& storage) : storage_(storage) {}

  // By the whole scheduler warp, in the cluster's first block.
  RAGGEDMM_DEVICE void push(const Tile& tile) {
    const uint32_t slot = state_.slot();
    isa::wait(storage_.empty[slot], state_.parity() ^ 1);
    isa::sync_warp();
    const int32_t words[kWords] = {tile.group, tile.first_row, tile.rows,    tile.first_k,
                                   tile.depth, tile.is_blank,  tile.columns, tile.first_column};
    if (const int rank = isa::lane_index(); rank < kClusterSize) {
      if constexpr (kClusterSize == 1) {
#pragma unroll
        for (int i = 0; i < kWords; ++i) storage_.tiles[slot][i] = words[i];
        isa::arrive(storage_.full[slot]);
      } else {
        isa::arrive_expecting_in_block(storage_.full[slot], sizeof words, rank);
        isa::send_to_block(&storage_.tiles[slot][0], &words[0], storage_.full[slot], rank);
        isa::send_to_block(&storage_.tiles[slot][4], &words[4], storage_.full[slot], rank);
      }
    }
    ++state_.count;
  }

  RAGGEDMM_DEVICE Tile pop_as_thread() {
    const Tile tile = read([](int32_t word) { return word; });
    release(true);
    return tile;
  }

  // The result is warp-uniform, and the compiler knows it.
  RAGGEDMM_DEVICE Tile pop_as_warp() {
    const Tile tile = read([](int32_t word) { return isa::warp_uniform(word); });
    isa::sync_warp();
    release(isa::lane_index() == 0);
    return tile;
  }

 private:
  template <class Pass>
  RAGGEDMM_DEVICE Tile read(const Pass& pass) {
    isa::wait(storage_.full[state_.slot()], state_.parity());
    const int32_t* words = storage_.tiles[state_.slot()];
    return {{pass(words[0]), pass(words[1]), pass(words[2]), pass(words[3]), pass(words[4]), pass(words[5]),
             pass(words[6])},
            pass(words[7])};
  }

  // An arrival across the cluster can overtake loads that wait behind the MMAs' traffic, and a fence between
  // them takes long. So a cluster releases each slot a tile later, when its words have long been used.
  RAGGEDMM_DEVICE void release(bool arrives) {
    constexpr uint32_t kDelay = kClusterSize > 1 ? 1 : 0;
    const PipelineState<kSlots> read{state_.count - kDelay};
    Cluster<kClusterSize>::arrive(storage_.empty[read.slot()], 0,
                                  arrives && (kDelay == 0 || state_.count > 0));
    ++state_.count;
  }

  Storage& storage_;
  PipelineState<kSlots> state_;
};

}  // namespace raggedmm::device
