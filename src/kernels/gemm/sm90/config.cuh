// Everything that a Hopper GEMM kernel knows at compile time, derived from its geometry and checked.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>
#include <variant>

#include "kernels/device/maxima_exchange.cuh"
#include "kernels/device/scale_ring.cuh"
#include "kernels/device/stage_ring.cuh"
#include "kernels/gemm/pipeline/layout.cuh"

namespace raggedmm::sm90 {

using namespace pipeline;

template <Geometry kGeometry>
struct Config : Layout<kGeometry> {
  using Base = Layout<kGeometry>;
  using Base::kClusterSize, Base::kFusion, Base::kIsQuantized, Base::kLeft, Base::kMaxRows, Base::kMethod;
  using Base::kWidensToFp8, Base::kStagingBuffers, Base::kStagingBytes, Base::stage_bytes;

  static constexpr int kBlocksPerSm = kGeometry.blocks_per_sm();
  static constexpr bool kQuantizes = kGeometry.quantizes_result();
  static constexpr bool kCanStoreColumns = kGeometry.can_store_columns();
  static constexpr bool kExpands = kGeometry.expands();
  static constexpr bool kHasIntegers = kMethod == Method::kExpandIntegers;
  static constexpr bool kHasScalesInStage = Base::kExpandsAcross || Base::kStagesColumns;
  static constexpr bool kHasScaleRing = kIsQuantized && !kHasScalesInStage;
  static constexpr int kPendingRows = kMaxRows;
  static constexpr int kHeldFp32Rows = kIsQuantized ? 0 : kPendingRows / 2;  // in the same registers

  // The warps, by warpgroup. The later ones hand most of their registers to the consumers.
  //
  //   | Kernel      | 0 and 1   | 2: loader, scheduler, and              | 3                    |
  //   |-------------|-----------|----------------------------------------|----------------------|
  //   | plain       | consumers | map updater                            |                      |
  //   | activation  | consumers | map updater or epilogue, epilogue      | gatherers, if single |
  //   | gradient    | consumers | map updater                            | epilogue             |
  //   | quantized   | consumers | map updater, scale loader              |                      |
  //   | and fused   | consumers | epilogue, scale loader                 |                      |
  //
  // The last has no warp to spare, so its scheduler updates the maps. A tall tile has one more warpgroup of
  // consumers before the others, which do their own epilogue.
  static constexpr bool kHasEpilogueWarps = kFusion != Fusion::kNone && !kQuantizes;
  static constexpr bool kSchedulerUpdatesMaps = kHasEpilogueWarps && kIsQuantized;
  static constexpr bool kHasFourthWarpgroup = kGeometry.has_fourth_warpgroup();
  static constexpr int kWarpgroups = kGeometry.warpgroups();
  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kLoaderWarp = kConsumerWarps;
  static constexpr int kSchedulerWarp = kConsumerWarps + 1;
  static constexpr int kMapUpdaterWarp = kConsumerWarps + 2;
  static constexpr int kScaleLoaderWarp = kConsumerWarps + 3;
  static constexpr int kGatherers = Base::kCanGather ? 4 : 0;
  static RAGGEDMM_HOST_DEVICE constexpr int epilogue_warps(bool has_lists) {
    if (!kHasEpilogueWarps) return 0;
    if (kFusion == Fusion::kActivation) return has_lists || kIsQuantized ? 1 : 2;
    return 4;
  }
  static constexpr int kThreads = (kWarpgroups + (kHasFourthWarpgroup ? 2 : 1)) * isa::kWarpgroupSize;
  // The registers of one thread from each warpgroup, together. The launch gives each a multiple of 8.
  static constexpr int kRegisters =
      64 * 1024 / kBlocksPerSm / kThreads / 8 * 8 * (kThreads / isa::kWarpgroupSize);
  static constexpr int kQuantizedRegisters =
      (kRegisters - (kHasEpilogueWarps ? 72 : 48)) / kWarpgroups / 8 * 8;
  // A consumer has a tile's sums, and the last tile's at half their size. One that stores them needs more.
  static constexpr int kConsumerRegisters =
      kIsQuantized ? kQuantizedRegisters : kMaxRows / 2 + kMaxRows / 4 + (kHasEpilogueWarps ? 24 : 40);
  static constexpr int kProducerRegisters = kIsQuantized
                                                ? kRegisters - kWarpgroups * kQuantizedRegisters
                                                : std::array<int, 3>{40, 72, 56}[static_cast<int>(kFusion)];
  static constexpr int kFourthRegisters = kRegisters - kWarpgroups * kConsumerRegisters - kProducerRegisters;

  // FP8 has a scale for each row, and for each strip. Expanding has one for each column. MXFP4 by FP8 has the
  // columns' and then the rows', and so has a ragged reduction.
  static constexpr int kFirstRowScale =
      kExpands || kWidensToFp8 || Base::kHasRaggedCodes ? kStrips * kStripColumns : 0;
  using ScaleRing = device::ScaleRing<kFirstRowScale + (kExpands ? 0 : kMaxRows + 8), kConsumerWarps,
                                      kExpands || (kGeometry.is_tall() && !Base::kHasRaggedCodes)
                                          ? device::ScaleOrder::kRowsOnM
                                          : device::ScaleOrder::kRowsOnN,
                                      kGeometry.scale_chunks(), kGeometry.lines_in_scale_chunk()>;
  using Exchange = device::MaximaExchange<kConsumerWarps>;

  static constexpr int kMaxSharedBytes = (228 / kBlocksPerSm - 1) * 1024;
  static constexpr int kBookkeepingBytes =
      round_up<int>(1024 + (kHasScaleRing ? sizeof(ScaleRing::Storage::words) : 0) +
                        (kQuantizes ? sizeof(typename Exchange::Storage) : 0),
                    1024);
  static constexpr int kLeastStageBytes = std::min(stage_bytes(1), Base::low_rank_stage_bytes(1));
  static constexpr int kPoolBytes =
      std::min(kMaxSharedBytes - kBookkeepingBytes - kWarpgroups * kStagingBuffers * kStagingBytes,
               16 * kLeastStageBytes - 1024);

  using Ring = device::StageRing<kPoolBytes, kClusterSize, kConsumerWarps,
                                 1 + kGatherers + (kHasScalesInStage ? 1 : 0)>;

  struct Shared {
    uint8_t pool[kPoolBytes];
    uint8_t staging[kWarpgroups][kStagingBuffers][kStagingBytes];
    Base::Queue::Storage queue;
    Ring::Barriers ring;
    isa::Barrier tile_wanted;
    isa::Barrier maps_ready[kMapSets];
    isa::Barrier chunk_full[kStagingBuffers], chunk_empty[kStagingBuffers];
    std::conditional_t<kHasScaleRing, typename ScaleRing::Storage, std::monostate> scales;
    std::conditional_t<kQuantizes, typename Exchange::Storage, std::monostate> exchange;
  };

  static constexpr bool kMayStartEarly =
      !kHasEpilogueWarps && !kIsQuantized && kClusterSize == 1 && kLeft == Major::kK;
  static RAGGEDMM_DEVICE bool starts_early(const Params& params) {
    return kMayStartEarly && params.starts_early;
  }

  static RAGGEDMM_DEVICE uint32_t thread_in_strip() { return thread_in_warpgroup(); }
  static constexpr int kLinesToSecondColumn = 8;

  static_assert(kPoolBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");
  static_assert(kPoolBytes >= (kExpands ? 2 : 4) * (stage_bytes(kMaxRows) +
                                                    (Base::kStagesColumns ? ScaleStaging::kMaxBytes : 0)));
  static_assert(kPoolBytes < Ring::kSlots * kLeastStageBytes);
  static_assert(kPoolBytes >= 2 * Base::low_rank_stage_bytes(kMaxRows));
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  static_assert(kWarpgroups * kConsumerRegisters + kProducerRegisters <= kRegisters);
};

}  // namespace raggedmm::sm90
