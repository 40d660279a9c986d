// How a tile lies in a cluster and in its stages. The configs of Hopper and of Blackwell build on this.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "core/schedule.hpp"
#include "kernels/device/cluster.cuh"
#include "kernels/device/swizzled.cuh"
#include "kernels/device/tile_queue.cuh"
#include "kernels/gemm/pipeline/geometry.hpp"
#include "kernels/gemm/pipeline/params.hpp"

namespace raggedmm::pipeline {

RAGGEDMM_DEVICE uint32_t thread_in_warpgroup() {
  return static_cast<uint32_t>(isa::thread_index()) % isa::kWarpgroupSize;
}

using device::swizzled;

template <Geometry kGeometry>
struct Layout {
  static constexpr DType kDType = kGeometry.dtype;
  static constexpr Major kLeft = kGeometry.left;
  static constexpr Major kRight = kGeometry.right;
  static constexpr bool kRaggedDepth = kGeometry.ragged_depth;
  static constexpr int k16BitRowStep = kGeometry.row_step(true);
  static constexpr int kFp32RowStep = kGeometry.row_step(false);
  static constexpr int kClusterSize = kGeometry.cluster_size;
  static constexpr int kMaxRows = kGeometry.max_rows();
  static constexpr Fusion kFusion = kGeometry.fusion;
  static constexpr bool kCanGather = kGeometry.can_gather();
  static constexpr Method kMethod = kGeometry.method;
  static constexpr bool kIsQuantized = kMethod != Method::kPlain;
  static constexpr bool kWidensToFp8 = kMethod == Method::kNibblesToFp8;
  static constexpr bool kHoldsStrips = kGeometry.holds_strips();
  static constexpr bool kExpandsAcross = kGeometry.expands_across();
  static constexpr bool kTakesLowRank = kGeometry.takes_low_rank();
  static constexpr bool kCanLoadOld = kGeometry.can_load_old(kDType);
  static constexpr bool kCanLoadOldFp32 = kGeometry.can_load_old(DType::kFloat32);
  static constexpr bool kFetchesOld = kGeometry.fetches_old(kDType);
  static constexpr bool kLoadsStrips = kGeometry.loads_strips();
  static constexpr bool kLeftHasNibbles = kGeometry.left_has_nibbles();
  static constexpr bool kRightHasNibbles = kGeometry.right_has_nibbles();
  static constexpr int kStageDepth = kGeometry.stage_depth();

  using Schedule = raggedmm::Schedule<kRaggedDepth, kLeft == Major::kK>;
  using Cluster = device::Cluster<kClusterSize>;
  using Queue = device::TileQueue<kClusterSize>;

  // A stage holds the strips of `right`, and then each panel of `left`, with as many boxes as the tile needs.
  static constexpr int kStripLineBytes = kGeometry.strip_line_bytes();
  static constexpr int kStripBoxBytes = kGeometry.strip_lines() * kStripLineBytes;
  // If its lines lie across the reduction, both strips are one box, and their scales follow.
  static constexpr int kStripBytes = kExpandsAcross ? 0 : kStripBoxBytes;
  static constexpr int kStripBoxes = kExpandsAcross ? 1 : kStrips;
  static constexpr int kStagedScaleBytes = kExpandsAcross ? 3 * 1024 : 0;
  static constexpr int kLeftOffset = kStripBoxes * kStripBoxBytes + kStagedScaleBytes;
  static constexpr int kLeftPanels = kGeometry.left_panels();
  static constexpr int kLeftBoxRows = kGeometry.left_box_rows();
  static constexpr int kLeftBoxBytes = kLeftBoxRows * kSwizzleBytes;
  // A Hopper pair has all of a tile's rows in both blocks. A Blackwell pair has half of the MMA's N in each.
  static constexpr bool kSplitsRows = kGeometry.is_blackwell && kClusterSize == 2;
  static RAGGEDMM_HOST_DEVICE constexpr uint32_t rows_in_block(uint32_t rows) {
    return kSplitsRows ? round_up<uint32_t>(rows, k16BitRowStep) / 2 : rows;
  }
  static RAGGEDMM_HOST_DEVICE constexpr uint32_t left_boxes(uint32_t rows) {
    return ceil_div<uint32_t>(rows_in_block(rows), kLeftBoxRows);
  }
  static RAGGEDMM_HOST_DEVICE constexpr uint32_t panel_bytes(uint32_t rows) {
    return left_boxes(rows) * kLeftBoxBytes;
  }
  static RAGGEDMM_HOST_DEVICE constexpr uint32_t stage_bytes(uint32_t rows) {
    return kLeftOffset + kLeftPanels * panel_bytes(rows);
  }

  // Where the columns' scales travel in the stage, they come last.
  static constexpr bool kStagesColumns = kGeometry.stages_columns();
  static RAGGEDMM_DEVICE uint32_t bytes_with_scales(const Params& params, uint32_t rows) {
    return stage_bytes(rows) + (kStagesColumns ? params.staging.bytes : 0);
  }

  // A low-rank term's stages are those of a 16-bit product, whatever the weights are.
  static constexpr int kPlainStripBytes = kStripColumns * kSwizzleBytes;
  static RAGGEDMM_HOST_DEVICE constexpr uint32_t low_rank_stage_bytes(uint32_t rows) {
    return kStrips * kPlainStripBytes + panel_bytes(rows);
  }
  static RAGGEDMM_DEVICE int32_t rank_in(const Params& params, const Tile& tile) {
    return kTakesLowRank && tile.depth > 0 ? params.rank : 0;
  }

  static constexpr int kStagingBuffers = kGeometry.staging_buffers();
  static constexpr int kStagingBytes = kGeometry.staging_bytes();
  static constexpr int k16BitStagedRows = kGeometry.staged_rows(kDType);
  static constexpr int kFp32StagedRows = kGeometry.staged_rows(DType::kFloat32);

  static RAGGEDMM_DEVICE bool gathers(const Params& params) {
    if constexpr (kCanGather) return params.left_rows != nullptr;
    return false;
  }

  // Whether the second strip has the first one's columns, from `up`.
  static RAGGEDMM_DEVICE bool has_up(const Problem& problem) {
    return kFusion == Fusion::kActivation && problem.has_up;
  }

  // Strips alternate between the blocks of a cluster, so that a narrow last tile still uses all of them.
  static RAGGEDMM_DEVICE int32_t strip_column(const Problem& problem, const Tile& tile, int strip) {
    if constexpr (kExpandsAcross)
      return tile.first_column + (Cluster::rank() * kStrips + strip) * kStripColumns;
    return tile.first_column +
           ((has_up(problem) ? 0 : strip) * kClusterSize + Cluster::rank()) * kStripColumns;
  }

  // A map's last coordinate. A matrix of a list, or one that all groups share, has a map of one slab.
  static RAGGEDMM_DEVICE int32_t slab_in(const Matrix& matrix, const Tile& tile) {
    return matrix.group_stride == 0 ? 0 : tile.group;
  }

  static RAGGEDMM_DEVICE int32_t block_count(const Tile& tile) {
    return static_cast<int32_t>(ceil_div<uint32_t>(leading_codes(tile) + tile.depth, kStageDepth));
  }

  // A ragged reduction of codes starts with its first scale's block, which has this many of other groups.
  static constexpr bool kHasRaggedCodes = kRaggedDepth && kIsQuantized;
  static RAGGEDMM_DEVICE int32_t leading_codes(const Tile& tile) {
    return kHasRaggedCodes && tile.depth > 0 ? static_cast<uint32_t>(tile.first_k) % kFp8Block : 0;
  }

  // One of 16-bit values is padded at its start, with this many zeros.
  static RAGGEDMM_DEVICE int32_t leading_zeros(const Tile& tile) {
    return kRaggedDepth ? block_count(tile) * kBlockDepth - tile.depth : 0;
  }

  static_assert(size_of(kDType) * kBlockDepth == kSwizzleBytes);
  static_assert(kMaxRows % kLeftBoxRows == 0 && kLeftBoxRows % rows_in_block(k16BitRowStep) == 0);
  static_assert(kMaxRows % k16BitStagedRows == 0 && kFp32RowStep % kFp32StagedRows == 0);
  static_assert(!kRaggedDepth || kHasRaggedCodes || (kLeft == Major::kMN && kRight == Major::kMN),
                "TMA cannot split a line");
  static_assert(kLeftBoxBytes % 1024 == 0 && kLeftOffset % 1024 == 0, "the swizzle repeats every 1024 bytes");
};

template <class Config>
RAGGEDMM_DEVICE const Scales& scales_of_strip(const Params& params, int strip) {
  return Config::has_up(params.problem) && strip == 1 ? params.scales.up : params.scales.right;
}

// Where a strip's first column lies among the rows of its scales.
template <class Config>
RAGGEDMM_DEVICE int32_t first_scale_row(const Params& params, int strip, int32_t column) {
  return Config::has_up(params.problem) ? scales_of_strip<Config>(params, strip).first_row + column : column;
}

}  // namespace raggedmm::pipeline
