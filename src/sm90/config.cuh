// Everything that a Hopper GEMM kernel knows at compile time, derived from its geometry and checked.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/host_device.hpp"
#include "core/schedule.hpp"
#include "device/cluster.cuh"
#include "device/stage_ring.cuh"
#include "device/tile_queue.cuh"
#include "sm90/geometry.hpp"
#include "sm90/params.hpp"

namespace raggedmm::sm90 {

// The 128-byte swizzle: the 16-byte pieces of a line are permuted by the line's number.
RAGGEDMM_DEVICE uint32_t swizzled(uint32_t line, uint32_t byte) {
  return line * kSwizzleBytes + (byte ^ line % 8 * 16);
}

template <Geometry kGeometry>
struct Config {
  static constexpr DType kDType = kGeometry.dtype;
  static constexpr Major kLeft = kGeometry.left;
  static constexpr Major kRight = kGeometry.right;
  static constexpr bool kRaggedDepth = kGeometry.ragged_depth;
  static constexpr int kNarrowRowStep = kGeometry.row_step(true);
  static constexpr int kWideRowStep = kGeometry.row_step(false);
  static constexpr int kClusterSize = kGeometry.cluster_size;
  static constexpr int kMaxRows = kGeometry.max_rows();
  static constexpr Fusion kFusion = kGeometry.fusion;
  static constexpr bool kCanGather = kGeometry.can_gather();

  // Warps: the consumers, then the loader, the scheduler, and either the keeper of maps or the gatherers.
  // Those make up a warpgroup, which hands its registers to the consumers.
  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kLoaderWarp = kConsumerWarps;
  static constexpr int kSchedulerWarp = kConsumerWarps + 1;
  static constexpr int kKeeperWarp = kConsumerWarps + 2;
  static constexpr int kFirstGathererWarp = kConsumerWarps + 2;
  static constexpr int kGatherers = 2;
  static constexpr int kThreads = (kWarpgroups + 1) * isa::kWarpgroupSize;
  static constexpr int kConsumerRegisters = 232;
  static constexpr int kProducerRegisters = 40;

  // A stage holds a strip of `right` for each warpgroup, then as many boxes of `left` as the tile needs.
  static constexpr int kStripBytes = kStripColumns * kSwizzleBytes;
  static constexpr int kLeftOffset = kWarpgroups * kStripBytes;
  static constexpr int kLeftBoxRows = kGeometry.left_box_rows();
  static constexpr int kLeftBoxBytes = kLeftBoxRows * kSwizzleBytes;
  static RAGGEDMM_HOST_DEVICE constexpr uint32_t left_boxes(uint32_t rows) {
    return ceil_div<uint32_t>(rows, kLeftBoxRows);
  }
  static RAGGEDMM_HOST_DEVICE constexpr uint32_t stage_bytes(uint32_t rows) {
    return kLeftOffset + left_boxes(rows) * kLeftBoxBytes;
  }

  static constexpr int kStagingBuffers = 2;
  static constexpr int kStagingBytes = kGeometry.staging_bytes();
  static constexpr int kNarrowStagedRows = kGeometry.staged_rows(kDType);
  static constexpr int kWideStagedRows = kGeometry.staged_rows(DType::kFloat32);

  // What only some kernels keep in shared memory: see gatherer.cuh and gradient_epilogue.cuh.
  struct GatherStorage {
    alignas(16) int32_t sources[kGatherers][kMaxRows / kGatherers];
  };
  static constexpr int kFetchedPasses = 4;
  struct Fetched {
    uint64_t first[kWarpgroups * isa::kWarpgroupSize], second[kWarpgroups * isa::kWarpgroupSize];
    float row_weight[kWarpgroups * isa::kWarpgroupSize];
  };
  struct GradientStorage {
    Fetched passes[kFetchedPasses];
  };
  struct NoStorage {};
  using Extra =
      std::conditional_t<kCanGather, GatherStorage,
                         std::conditional_t<kFusion == Fusion::kGradient, GradientStorage, NoStorage>>;

  static constexpr int kMaxSharedBytes = 227 * 1024;
  static constexpr int kBookkeepingBytes = 1024 + (std::is_empty_v<Extra> ? 0 : sizeof(Extra));
  static constexpr int kPoolBytes =
      kMaxSharedBytes - kBookkeepingBytes - kWarpgroups * kStagingBuffers * kStagingBytes;

  using Params = std::conditional_t<kFusion == Fusion::kNone, sm90::Params, FusedParams>;
  using Schedule = raggedmm::Schedule<kRaggedDepth, kLeft == Major::kK>;
  using Cluster = device::Cluster<kClusterSize>;
  using Ring = device::StageRing<kPoolBytes, kClusterSize, kConsumerWarps, 1 + (kCanGather ? kGatherers : 0)>;
  using Queue = device::TileQueue<kClusterSize>;

  struct Shared {
    uint8_t pool[kPoolBytes];
    uint8_t staging[kWarpgroups][kStagingBuffers][kStagingBytes];
    Queue::Storage queue;
    Ring::Barriers ring;
    isa::Barrier tile_wanted;
    isa::Barrier maps_ready[kMapSets];
    Extra extra;
  };

  static RAGGEDMM_DEVICE bool gathers(const Params& params) {
    if constexpr (kCanGather) return params.left_rows != nullptr;
    return false;
  }

  // Whether the second warpgroup takes the first one's columns, from `up`.
  static RAGGEDMM_DEVICE bool has_up(const Problem& problem) {
    return kFusion == Fusion::kActivation && problem.has_up;
  }

  // Strips alternate between the blocks of a cluster, so that a narrow last tile still uses all of them.
  static RAGGEDMM_DEVICE int32_t strip_column(const Problem& problem, const Tile& tile, int warpgroup) {
    return tile.first_column +
           ((has_up(problem) ? 0 : warpgroup) * kClusterSize + Cluster::rank()) * kStripColumns;
  }

  // A map's last coordinate. A matrix of a list, or one that all groups share, has a map of one slab.
  static RAGGEDMM_DEVICE int32_t slab_in(const Matrix& matrix, const Tile& tile) {
    return matrix.group_stride == 0 ? 0 : tile.group;
  }

  static RAGGEDMM_DEVICE int32_t block_count(const Tile& tile) {
    return static_cast<int32_t>(ceil_div<uint32_t>(tile.depth, kBlockDepth));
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
  static_assert(kPoolBytes >= 4 * stage_bytes(kMaxRows));
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  static_assert((kWarpgroups * kConsumerRegisters + kProducerRegisters) * isa::kWarpgroupSize <= 64 * 1024);
};

}  // namespace raggedmm::sm90
