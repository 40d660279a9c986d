// The Blackwell grouped GEMM. It has run in the tests' emulator, and never on hardware.
//
//   scheduler --tiles--> loader --stages--> issuer --tensor memory--> unloaders --chunks--> epilogue warps
//
// The scheduler, the loader, the map updater, the gatherers, the epilogues and their barriers are Hopper's. A
// commit arrives in both blocks of a CTA pair.
//
// | Barrier      | Who arrives                         | Who waits        | What it protects             |
// |--------------|-------------------------------------|------------------|------------------------------|
// | ring.full    | loader, TMA, copiers, and the relay | issuer, relay    | a stage has been loaded      |
// | ring.empty   | a commit                            | loader, copiers  | a stage has been multiplied  |
// |              |                                     | the issuer       | its scales' buffer is free   |
// | scales.full  | the scale loader's copies           | issuer, relay    | a chunk of scales has landed |
// | scales.empty | a commit                            | the scale loader | it is in tensor memory       |
// | sums_full    | a commit                            | unloaders        | a tile has been summed       |
// | sums_empty   | the cluster's unloaders             | the issuer       | its sums have been read      |
#pragma once

#include <cstdint>

#include "kernels/gemm/pipeline/epilogue_warp.cuh"
#include "kernels/gemm/pipeline/gatherer.cuh"
#include "kernels/gemm/pipeline/listed_maps.cuh"
#include "kernels/gemm/pipeline/loader.cuh"
#include "kernels/gemm/pipeline/scheduler.cuh"
#include "kernels/gemm/sm100/config.cuh"
#include "kernels/gemm/sm100/expander.cuh"
#include "kernels/gemm/sm100/issuer.cuh"
#include "kernels/gemm/sm100/quantizing_step.cuh"
#include "kernels/gemm/sm100/relay.cuh"
#include "kernels/gemm/sm100/scale_loader.cuh"
#include "kernels/gemm/sm100/unloader.cuh"

namespace raggedmm::sm100 {

template <class Config>
RAGGEDMM_DEVICE void init_barriers(const Params& params, typename Config::Shared& shared) {
  const int relays = Config::kClusterSize - 1 - Config::Cluster::rank();
  const int map_updaters = params.map_slots != nullptr ? 1 : 0;
  const int copiers = Config::kCanGather && !Config::gathers(params) ? 0 : Config::kStageCopiers;
  shared.ring.init(1 + relays + copiers * isa::kWarpSize);
  shared.queue.init(kUnloaders + 2 + map_updaters + Config::kEpilogueWarps + copiers +
                    (Config::kIsBlockScaled ? 1 : 0));
  isa::init(shared.tile_wanted, 1);
  isa::init(shared.maps_ready, 1);
  if constexpr (Config::kIsBlockScaled) shared.scales.init();
  isa::init(shared.sums_full, 1);
  isa::init(shared.sums_empty, kUnloaders * Config::kClusterSize);
  if constexpr (Config::kEpilogueWarps > 0) {
    isa::init(shared.chunk_full, kUnloaders);
    isa::init(shared.chunk_empty, Config::kEpilogueWarps);
  }
}

template <class Config>
RAGGEDMM_DEVICE void sync_tensor_memory() {
  isa::fence_tensors_before_sync();
  Config::Cluster::sync();
  isa::fence_tensors_after_sync();
}

template <class Config>
RAGGEDMM_DEVICE void unload(const Params& params, typename Config::Shared& shared, isa::TensorAddress memory,
                            int warp) {
  if constexpr (Config::kEpilogueWarps > 0) {
    unload_tiles<Config, HandoverEpilogue<Config>>(params, shared, memory, warp);
  } else if (params.store_path != StorePath::k16Bit) {
    unload_tiles<Config, EpilogueFp32<Config>>(params, shared, memory, warp);
  } else if (!Config::kFetchesOld || !params.problem.accumulate) {
    unload_tiles<Config, Epilogue16Bit<Config>>(params, shared, memory, warp);
  } else if constexpr (Config::kFetchesOld) {
    unload_tiles<Config, Epilogue16Bit<Config>, true>(params, shared, memory, warp);
  }
}

template <class Config>
RAGGEDMM_DEVICE void copy(const Params& params, typename Config::Shared& shared, int index) {
  if constexpr (Config::kIsBlockScaled) {
    copy_for_tiles<Config>(shared, ScaleLoader<Config>(params, shared));
  } else if constexpr (Config::kExpanders > 0) {
    copy_for_tiles<Config>(shared, Expander<Config>(params, shared, index));
  } else if constexpr (Config::kCanGather) {
    if (Config::gathers(params)) copy_for_tiles<Config>(shared, Gatherer<Config>(params, shared, index));
  }
}

template <class Config>
RAGGEDMM_DEVICE void play_role(const Params& params, typename Config::Shared& shared,
                               isa::TensorAddress memory, int warp) {
  const bool is_first = Config::Cluster::rank() == 0;
  if (warp < kUnloaders) {
    unload<Config>(params, shared, memory, warp);
  } else if (warp == kLoaderWarp) {
    if (isa::elect_one()) load_tiles<Config>(params, shared);
  } else if (warp == kSchedulerWarp) {
    if (is_first) schedule_tiles<Config>(params, shared);
  } else if (warp == kMapUpdaterWarp) {
    if (params.map_slots != nullptr) update_maps<Config>(params, shared);
  } else if (warp == kIssuerWarp) {
    is_first ? issue_tiles<Config>(params, shared, memory) : relay_tiles<Config>(params, shared);
  } else if (warp >= Config::kFirstCopier) {
    copy<Config>(params, shared, warp - Config::kFirstCopier);
  } else if constexpr (Config::kWritesCodes) {
    run_epilogues<Config, Config::kEpilogueWarps, QuantizingStep>(params, shared);
  } else if constexpr (Config::kEpilogueWarps > 0) {
    run_epilogues<Config, Config::kEpilogueWarps>(params, shared);
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    gemm_kernel(const __grid_constant__ isa::KernelParameter<Params> params) {
  auto& shared = isa::shared_storage<typename Config::Shared>();
  const int warp = isa::warp_uniform(isa::thread_index() / isa::kWarpSize);
  if (warp == kLoaderWarp && isa::elect_one()) prefetch_maps<Config>(params);
  if (warp == kSchedulerWarp && isa::elect_one()) init_barriers<Config>(params, shared);
  Config::Cluster::publish_barriers();
  if (warp == kIssuerWarp)
    isa::allocate_tensor_memory<Config::kClusterSize, kTensorColumns>(shared.tensor_memory);
  sync_tensor_memory<Config>();
  const isa::TensorAddress memory = isa::warp_uniform(static_cast<int>(shared.tensor_memory));
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();

  play_role<Config>(params, shared, memory, warp);

  isa::sync_warp();
  sync_tensor_memory<Config>();
  if (warp == kIssuerWarp) isa::free_tensor_memory<Config::kClusterSize, kTensorColumns>(memory);
}

}  // namespace raggedmm::sm100
