// Everything that a Hopper GEMM kernel knows at compile time, derived from its geometry and checked.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>
#include <variant>

#include "core/host_device.hpp"
#include "core/schedule.hpp"
#include "device/cluster.cuh"
#include "device/maxima_exchange.cuh"
#include "device/scale_ring.cuh"
#include "device/stage_ring.cuh"
#include "device/swizzled.cuh"
#include "device/tile_queue.cuh"
#include "sm90/geometry.hpp"
#include "sm90/params.hpp"

namespace raggedmm::sm90 {

RAGGEDMM_DEVICE uint32_t thread_in_warpgroup() {
  return static_cast<uint32_t>(isa::thread_index()) % isa::kWarpgroupSize;
}

using device::swizzled;

template <Geometry kGeometry>
struct Config {
  static constexpr DType kDType = kGeometry.dtype;
  static constexpr Major kLeft = kGeometry.left;
  static constexpr Major kRight = kGeometry.right;
  static constexpr bool kRaggedDepth = kGeometry.ragged_depth;
  static constexpr int kNarrowRowStep = kGeometry.row_step(true);
  static constexpr int kWideRowStep = kGeometry.row_step(false);
  static constexpr int kBlocksPerSm = kGeometry.blocks_per_sm();
  static constexpr int kClusterSize = kGeometry.cluster_size;
  static constexpr int kMaxRows = kGeometry.max_rows();
  static constexpr Fusion kFusion = kGeometry.fusion;
  static constexpr bool kCanGather = kGeometry.can_gather();
  static constexpr Method kMethod = kGeometry.method;
  static constexpr bool kIsQuantized = kMethod != Method::kPlain;
  static constexpr bool kQuantizes = kIsQuantized && kFusion != Fusion::kNone;  // its result
  static constexpr bool kExpands = kGeometry.expands();
  static constexpr int kStageDepth = kGeometry.stage_depth();

  // The warps, by warpgroup. The later ones hand most of their registers to the consumers.
  //
  //   | Kernel      | 0 and 1   | 2                                                | 3                    |
  //   |-------------|-----------|--------------------------------------------------|----------------------|
  //   | plain       | consumers | loader, scheduler, keeper                        |                      |
  //   | activation  | consumers | loader, scheduler, keeper or finisher, finisher  | gatherers, if single |
  //   | gradient    | consumers | loader, scheduler, keeper                        | finishers            |
  //   | quantized   | consumers | loader, scheduler, keeper, scaler                |                      |
  //
  // A tall tile has one more warpgroup of consumers before the others.
  static constexpr bool kHasFinishers = kFusion != Fusion::kNone && !kIsQuantized;
  static constexpr bool kHasFourthWarpgroup = kGeometry.has_fourth_warpgroup();
  static constexpr int kWarpgroups = kGeometry.warpgroups();
  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kLoaderWarp = kConsumerWarps;
  static constexpr int kSchedulerWarp = kConsumerWarps + 1;
  static constexpr int kKeeperWarp = kConsumerWarps + 2;
  static constexpr int kScalerWarp = kConsumerWarps + 3;
  static constexpr int kGatherers = kCanGather ? 4 : 0;
  static RAGGEDMM_HOST_DEVICE constexpr int finishers(bool has_lists) {
    if (!kHasFinishers) return 0;
    if (kFusion == Fusion::kActivation) return has_lists ? 1 : 2;
    return 4;
  }
  static constexpr int kThreads = (kWarpgroups + (kHasFourthWarpgroup ? 2 : 1)) * isa::kWarpgroupSize;
  // The registers of one thread from each warpgroup, together. The launch gives each a multiple of 8.
  static constexpr int kRegisters =
      64 * 1024 / kBlocksPerSm / kThreads / 8 * 8 * (kThreads / isa::kWarpgroupSize);
  static constexpr int kQuantizedRegisters = (kRegisters - 48) / kWarpgroups / 8 * 8;
  // A consumer has a tile's sums, and the last tile's at half their size. One that stores them needs more.
  static constexpr int kConsumerRegisters =
      kIsQuantized ? kQuantizedRegisters : kMaxRows / 2 + kMaxRows / 4 + (kHasFinishers ? 24 : 40);
  static constexpr int kProducerRegisters = kIsQuantized
                                                ? kRegisters - kWarpgroups * kQuantizedRegisters
                                                : std::array<int, 3>{40, 72, 56}[static_cast<int>(kFusion)];
  static constexpr int kFourthRegisters = kRegisters - kWarpgroups * kConsumerRegisters - kProducerRegisters;

  // A stage holds the strips of `right`, and then each panel of `left`, with as many boxes as the tile needs.
  static constexpr int kStripLineBytes = kGeometry.strip_line_bytes();
  static constexpr int kStripBytes = kStripColumns * kStripLineBytes;
  static constexpr int kLeftOffset = kStrips * kStripBytes;
  static constexpr int kLeftPanels = kGeometry.left_panels();
  static constexpr int kLeftBoxRows = kGeometry.left_box_rows();
  static constexpr int kLeftBoxBytes = kLeftBoxRows * kSwizzleBytes;
  static RAGGEDMM_HOST_DEVICE constexpr uint32_t left_boxes(uint32_t rows) {
    return ceil_div<uint32_t>(rows, kLeftBoxRows);
  }
  static RAGGEDMM_HOST_DEVICE constexpr uint32_t panel_bytes(uint32_t rows) {
    return left_boxes(rows) * kLeftBoxBytes;
  }
  static RAGGEDMM_HOST_DEVICE constexpr uint32_t stage_bytes(uint32_t rows) {
    return kLeftOffset + kLeftPanels * panel_bytes(rows);
  }

  static constexpr int kStagingBuffers = kGeometry.staging_buffers();
  static constexpr int kStagingBytes = kGeometry.staging_bytes();
  static constexpr int kNarrowStagedRows = kGeometry.staged_rows(kDType);
  static constexpr int kWideStagedRows = kGeometry.staged_rows(DType::kFloat32);

  // FP8 has a scale for each row, and for each strip. Expanding has one for each column.
  using ScaleRing = device::ScaleRing<kExpands ? kStrips * kStripColumns : kMaxRows + 8, kConsumerWarps,
                                      kMethod != Method::kFp8, kGeometry.scale_chunks()>;
  using Exchange = device::MaximaExchange<kConsumerWarps>;

  static constexpr int kMaxSharedBytes = (228 / kBlocksPerSm - 1) * 1024;
  static constexpr int kBookkeepingBytes =
      round_up<int>(1024 + (kIsQuantized ? sizeof(ScaleRing::Storage::words) : 0) +
                        (kQuantizes ? sizeof(typename Exchange::Storage) : 0),
                    1024);
  static constexpr int kPoolBytes =
      kMaxSharedBytes - kBookkeepingBytes - kWarpgroups * kStagingBuffers * kStagingBytes;

  using Params = std::conditional_t<kIsQuantized, QuantizedParams,
                                    std::conditional_t<kHasFinishers, FusedParams, sm90::Params>>;
  using Schedule = raggedmm::Schedule<kRaggedDepth, kLeft == Major::kK>;
  using Cluster = device::Cluster<kClusterSize>;
  using Ring = device::StageRing<kPoolBytes, kClusterSize, kConsumerWarps, 1 + kGatherers>;
  using Queue = device::TileQueue<kClusterSize>;

  struct Shared {
    uint8_t pool[kPoolBytes];
    uint8_t staging[kWarpgroups][kStagingBuffers][kStagingBytes];
    Queue::Storage queue;
    Ring::Barriers ring;
    isa::Barrier tile_wanted;
    isa::Barrier maps_ready[kMapSets];
    isa::Barrier chunk_full[kStagingBuffers], chunk_empty[kStagingBuffers];
    std::conditional_t<kIsQuantized, typename ScaleRing::Storage, std::monostate> scales;
    std::conditional_t<kQuantizes, typename Exchange::Storage, std::monostate> exchange;
  };

  static RAGGEDMM_DEVICE bool gathers(const Params& params) {
    if constexpr (kCanGather) return params.left_rows != nullptr;
    return false;
  }

  static constexpr bool kMayStartEarly =
      !kHasFinishers && !kIsQuantized && kClusterSize == 1 && kLeft == Major::kK;
  static RAGGEDMM_DEVICE bool starts_early(const Params& params) {
    return kMayStartEarly && params.starts_early;
  }

  // Whether the second strip has the first one's columns, from `up`.
  static RAGGEDMM_DEVICE bool has_up(const Problem& problem) {
    return kFusion == Fusion::kActivation && problem.has_up;
  }

  // Strips alternate between the blocks of a cluster, so that a narrow last tile still uses all of them.
  static RAGGEDMM_DEVICE int32_t strip_column(const Problem& problem, const Tile& tile, int strip) {
    return tile.first_column +
           ((has_up(problem) ? 0 : strip) * kClusterSize + Cluster::rank()) * kStripColumns;
  }

  // A map's last coordinate. A matrix of a list, or one that all groups share, has a map of one slab.
  static RAGGEDMM_DEVICE int32_t slab_in(const Matrix& matrix, const Tile& tile) {
    return matrix.group_stride == 0 ? 0 : tile.group;
  }

  static RAGGEDMM_DEVICE int32_t block_count(const Tile& tile) {
    return static_cast<int32_t>(ceil_div<uint32_t>(tile.depth, kStageDepth));
  }

  // A ragged reduction is padded at its start, with this many zeros.
  static RAGGEDMM_DEVICE int32_t leading_zeros(const Tile& tile) {
    return kRaggedDepth ? block_count(tile) * kBlockDepth - tile.depth : 0;
  }

  static_assert(size_of(kDType) * kBlockDepth == kSwizzleBytes);
  static_assert(kMaxRows % kLeftBoxRows == 0 && kLeftBoxRows % kNarrowRowStep == 0);
  static_assert(kMaxRows % kNarrowStagedRows == 0 && kWideRowStep % kWideStagedRows == 0);
  static_assert(!kRaggedDepth || (kLeft == Major::kMN && kRight == Major::kMN), "TMA cannot split a line");
  static_assert(kPoolBytes % 1024 == 0 && kLeftBoxBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");
  static_assert(kPoolBytes >= (kExpands ? 2 : 4) * stage_bytes(kMaxRows));
  static_assert(kPoolBytes < Ring::kSlots * stage_bytes(1));
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  static_assert(kWarpgroups * kConsumerRegisters + kProducerRegisters <= kRegisters);
};

}  // namespace raggedmm::sm90
