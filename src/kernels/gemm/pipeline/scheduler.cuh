// The scheduler: one warp of a cluster's first block, which finds the tiles and queues them for all the
// others.
#pragma once

#include <cstdint>

#include "kernels/device/tile_finder.cuh"
#include "kernels/gemm/pipeline/layout.cuh"

namespace raggedmm::pipeline {

// Calls after_push() for each tile, and for the end of the queue.
template <class Config, class AfterPush>
RAGGEDMM_DEVICE void schedule_tiles(const Params& params, typename Config::Shared& shared,
                                    const AfterPush& after_push) {
  device::TileFinder<typename Config::Schedule> finder(params.problem, params.tile_shape, params.error_word);
  typename Config::Queue queue(shared.queue);
  int32_t number = Config::Cluster::index();
  uint32_t parity = 0;
  for (Tile tile; finder.find(number, tile); parity ^= 1) {
    queue.push(tile);
    after_push();
    if (params.tile_counter == nullptr) {
      number += Config::Cluster::count();
    } else {
      isa::wait(shared.tile_wanted, parity);
      if (isa::lane_index() == 0)
        number = Config::Cluster::count() + isa::atomic_increment(params.tile_counter);
      number = isa::shuffle(number, 0);
    }
  }
  queue.push(Tile{});
  after_push();
}

template <class Config>
RAGGEDMM_DEVICE void schedule_tiles(const Params& params, typename Config::Shared& shared) {
  schedule_tiles<Config>(params, shared, [] {});
}

}  // namespace raggedmm::pipeline
