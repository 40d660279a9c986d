// The Hopper grouped GEMM: persistent, with one branch for each role.
//
//   scheduler (a warp of the cluster's first block) --tiles--> loader (a thread) --stages--> consumers
//
// | Barrier      | Who arrives                          | Who waits         | What it protects             |
// |--------------|--------------------------------------|-------------------|------------------------------|
// | queue.full   | the scheduler                        | every other role  | a tile has been written      |
// | queue.empty  | every other role in the cluster      | the scheduler     | a tile has been read         |
// | tile_wanted  | the loader, near the end of a tile   | the scheduler     | no tile is drawn too early   |
// | maps_ready   | the map updater, for lists only      | loader, consumers | a tile's maps are published  |
// | ring.full    | the loader, TMA, any copying warps   | consumers         | a stage has been loaded      |
// | ring.empty   | the cluster's consumer warps         | loader, gatherers | a stage has been multiplied  |
// | named 1, 2   | a warpgroup                          | that warpgroup    | its staging buffers          |
// | named 2 to 4 | warpgroups, in a ragged FP8 product  | the same          | a group's edge has been cut  |
// | chunk_full   | consumer warps, if fused             | epilogue warps    | a chunk has been staged      |
// | chunk_empty  | epilogue warps                       | consumers         | a chunk has been taken       |
// | scales.full  | the scale loader's copies            | consumers         | a chunk of scales has landed |
// | scales.empty | consumer warps                       | the scale loader  | it has been read             |
// | exchange     | a warp's twin, if the result is FP8  | that warp         | its rows' maxima have come   |
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/gemm/pipeline/epilogue_warp.cuh"
#include "kernels/gemm/pipeline/gatherer.cuh"
#include "kernels/gemm/pipeline/listed_maps.cuh"
#include "kernels/gemm/pipeline/loader.cuh"
#include "kernels/gemm/pipeline/params.hpp"
#include "kernels/gemm/pipeline/scheduler.cuh"
#include "kernels/gemm/sm90/across_scales.cuh"
#include "kernels/gemm/sm90/config.cuh"
#include "kernels/gemm/sm90/consumer.cuh"
#include "kernels/gemm/sm90/ragged_scale_loader.cuh"
#include "kernels/gemm/sm90/scale_loader.cuh"

namespace raggedmm::sm90 {

template <class Config>
RAGGEDMM_DEVICE void init_barriers(const Params& params, typename Config::Shared& shared) {
  const int gatherers = Config::gathers(params) ? Config::kGatherers : 0;
  const int map_updaters = params.map_slots != nullptr ? 1 : 0;
  const int epilogue_warps = Config::epilogue_warps(map_updaters > 0);
  constexpr int kScaleLoaders = Config::kIsQuantized ? 1 : 0;
  shared.ring.init(1 + (Config::kHasScalesInStage ? kScaleLoaders : gatherers) * isa::kWarpSize);
  shared.queue.init(Config::kConsumerWarps + 1 + gatherers + map_updaters + epilogue_warps + kScaleLoaders);
  isa::init(shared.tile_wanted, 1);
  isa::init(shared.maps_ready, 1);
  if constexpr (Config::kHasScaleRing) shared.scales.init();
  if constexpr (Config::kQuantizes) shared.exchange.init();
  if constexpr (Config::kHasEpilogueWarps) {
    isa::init(shared.chunk_full, Config::kConsumerWarps);
    isa::init(shared.chunk_empty, epilogue_warps);
  }
}

template <class Config>
RAGGEDMM_DEVICE void load_scales(const Params& params, typename Config::Shared& shared) {
  using Across =
      std::conditional_t<Config::kHasIntegers, AcrossIntegerLoader<Config>, AcrossScaleLoader<Config>>;
  using Along = std::conditional_t<Config::kStagesColumns, StagedScaleLoader<Config>, ScaleLoader<Config>>;
  if constexpr (Config::kHasRaggedCodes) {
    copy_for_tiles<Config>(shared, RaggedScaleLoader<Config>(params, shared));
  } else {
    copy_for_tiles<Config>(shared, std::conditional_t<Config::kExpandsAcross, Across, Along>(params, shared));
  }
}

template <class Config>
RAGGEDMM_DEVICE void schedule(const Params& params, typename Config::Shared& shared) {
  const bool updates_maps = Config::kSchedulerUpdatesMaps && params.map_slots != nullptr;
  if (Config::Cluster::rank() == 0) {
    MapUpdater<Config> updater(params, shared);
    schedule_tiles<Config>(params, shared, [&] {
      if (updates_maps) updater.serve_next_tile();
    });
  } else if (updates_maps) {
    update_maps<Config>(params, shared);
  }
}

template <class Config>
RAGGEDMM_DEVICE void produce(const Params& params, typename Config::Shared& shared, int warp) {
  if (warp == Config::kLoaderWarp) {
    if (isa::elect_one()) load_tiles<Config>(params, shared);
  } else if (warp == Config::kSchedulerWarp) {
    schedule<Config>(params, shared);
  } else if (!Config::kSchedulerUpdatesMaps && warp == Config::kMapUpdaterWarp &&
             params.map_slots != nullptr) {
    update_maps<Config>(params, shared);
  } else if constexpr (Config::kIsQuantized) {
    if (warp == Config::kScaleLoaderWarp) {
      load_scales<Config>(params, shared);
    } else if constexpr (Config::kHasEpilogueWarps) {
      run_epilogues<Config, Config::epilogue_warps(false)>(params, shared);
    }
  } else if constexpr (Config::kFusion == Fusion::kActivation) {
    params.map_slots != nullptr ? run_epilogues<Config, Config::epilogue_warps(true)>(params, shared)
                                : run_epilogues<Config, Config::epilogue_warps(false)>(params, shared);
  }
}

template <class Config>
RAGGEDMM_DEVICE void assist(const Params& params, typename Config::Shared& shared, int warp) {
  if constexpr (Config::kCanGather) {
    if (Config::gathers(params))
      copy_for_tiles<Config>(shared, Gatherer<Config>(params, shared, warp % Config::kGatherers));
  } else {
    run_epilogues<Config, Config::epilogue_warps(false)>(params, shared);
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    gemm_kernel(const __grid_constant__ isa::KernelParameter<Params> params) {
  auto& shared = isa::shared_storage<typename Config::Shared>();
  const int warp = isa::warp_uniform(isa::thread_index() / isa::kWarpSize);
  if (warp == Config::kLoaderWarp && isa::elect_one()) prefetch_maps<Config>(params);
  if (warp == Config::kSchedulerWarp && isa::elect_one()) init_barriers<Config>(params, shared);
  Config::Cluster::publish_barriers();
  const bool is_producer = warp / 4 == Config::kWarpgroups;
  if (!is_producer || !Config::starts_early(params)) {
    isa::wait_for_previous_kernel();
    isa::let_next_kernel_launch();
  }

  if (warp < Config::kConsumerWarps) {
    isa::raise_register_limit<Config::kConsumerRegisters>();
    consume<Config>(params, shared, warp);
  } else if (!Config::kHasFourthWarpgroup || is_producer) {
    isa::lower_register_limit<Config::kProducerRegisters>();
    produce<Config>(params, shared, warp);
  } else if constexpr (Config::kHasFourthWarpgroup) {
    isa::lower_register_limit<Config::kFourthRegisters>();
    assist<Config>(params, shared, warp);
  }
  isa::sync_warp();
  Config::Cluster::leave();
}

}  // namespace raggedmm::sm90
