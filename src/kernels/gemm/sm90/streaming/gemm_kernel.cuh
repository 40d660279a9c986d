// Hopper's grouped GEMM for groups of few rows. Its blocks are small, so that an SM holds two: one's
// epilogue then hides behind another's loads, and the next kernel's blocks find room to start on their
// weights.
//
//   weight loader (a warp) --tiles, stages--> four consumer warps <--stages-- row loader (a warp)
//
// | Barrier     | Who arrives                        | Who waits             | What it protects            |
// |-------------|------------------------------------|-----------------------|-----------------------------|
// | queue.full  | the weight loader                  | the other warps       | a tile has been written     |
// | queue.empty | the other warps                    | the weight loader     | a tile has been read        |
// | ring.full   | both loaders, their copies, TMA    | consumers             | a stage has been loaded     |
// | ring.empty  | consumers                          | both loaders          | a stage has been multiplied |
// | have_come   | the cluster's consumers, for codes | consumers             | the rows' maxima have come  |
#pragma once

#include <cstdint>

#include "kernels/gemm/sm90/streaming/consumer.cuh"
#include "kernels/gemm/sm90/streaming/row_loader.cuh"
#include "kernels/gemm/sm90/streaming/weight_loader.cuh"

namespace raggedmm::streaming {

// For every warp but the weight loader, which ends each product's tiles with an empty one.
template <class Config, class Role>
RAGGEDMM_DEVICE void take_tiles(const Params& params, typename Config::Shared& shared, Role role) {
  typename Config::Queue queue(shared.queue);
#pragma unroll 1
  for (int index = 0; index < params.product_count; ++index) {
    for (Tile tile = queue.pop_as_warp(); tile.rows > 0; tile = queue.pop_as_warp())
      role.take(params.products[index], tile);
  }
}

template <class Config>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    gemm_kernel(const __grid_constant__ isa::KernelParameter<Params> params) {
  auto& shared = isa::shared_storage<typename Config::Shared>();
  const int warp = isa::warp_uniform(isa::thread_index() / isa::kWarpSize);
  if (warp < params.product_count * kHalves && isa::elect_one())
    isa::prefetch(&params.products[warp / kHalves].weights[warp % kHalves]);
  if (warp == kWeightLoaderWarp && isa::elect_one()) {
    shared.ring.init(1 + (Config::kHasScales ? 2 : 1) * isa::kWarpSize);
    shared.queue.init(kConsumerWarps + 1);
    if constexpr (Config::kIsFp8) isa::init(shared.maxima.have_come, 1);
  }
  isa::fence_barrier_init();
  Config::cluster_size(params) > 1 ? isa::sync_cluster_relaxed() : isa::sync_block();

  if (warp < kConsumerWarps) {
    take_tiles<Config>(params, shared, Consumer<Config>(params, shared));
  } else if (warp == kWeightLoaderWarp) {
    WeightLoader<Config> loader(params, shared);
#pragma unroll 1
    for (int index = 0; index < params.product_count; ++index) loader.load(params.products[index]);
  } else {
    isa::wait_for_previous_kernel();
    isa::let_next_kernel_launch();
    take_tiles<Config>(params, shared, RowLoader<Config>(params, shared));
  }
  isa::wait_for_thread_copies();  // shared memory must outlive them
  isa::sync_warp();
  if (Config::cluster_size(params) > 1) isa::sync_cluster_relaxed();
}

}  // namespace raggedmm::streaming
