// Everything that a Blackwell GEMM kernel knows at compile time, derived from its geometry and checked.
#pragma once

#include <cstdint>
#include <type_traits>
#include <variant>

#include "core/swizzle.hpp"
#include "kernels/device/scale_ring.cuh"
#include "kernels/device/stage_ring.cuh"
#include "kernels/gemm/pipeline/layout.cuh"
#include "kernels/isa/tcgen05.cuh"

namespace raggedmm::sm100 {

using namespace pipeline;

// The warps. The first eight unload the sums, four of them for each strip. After these come any epilogue
// warps, and then any copiers: the gatherers, the expanders, or the scale loader.
inline constexpr int kUnloaders = 4 * kStrips;
inline constexpr int kLoaderWarp = kUnloaders;
inline constexpr int kSchedulerWarp = kUnloaders + 1;
inline constexpr int kMapUpdaterWarp = kUnloaders + 2;
inline constexpr int kIssuerWarp = kUnloaders + 3;

// Tensor memory has a lane for each of the block's columns. Its own columns hold two tiles' sums, with one
// for each row, and then two stages' scales.
inline constexpr uint32_t kTensorColumns = 512;
inline constexpr uint32_t kSumBuffers = 2;
inline constexpr uint32_t kScaleBuffers = 2;

// A line of the ring of scales is an atom for the strips, and then those for the rows.
inline constexpr int kRowAtoms = 2;

// A warp reaches only the 32 lanes of its index modulo 4. This is which 16 of the 128 it unloads.
RAGGEDMM_DEVICE uint32_t unloader_of(uint32_t warp) { return warp % 4 * 2 + warp / 4; }

template <Geometry kGeometry>
struct Config : Layout<kGeometry> {
  using Base = Layout<kGeometry>;
  using Base::kMaxRows, Base::kStagingBuffers, Base::kStagingBytes, Base::stage_bytes;

  static constexpr bool kIsBlockScaled = kGeometry.is_block_scaled();
  static constexpr bool kWritesCodes = kGeometry.writes_own_format();
  static constexpr int kEpilogueWarps = Base::kFusion == Fusion::kNone ? 0 : 4;
  static constexpr int kFirstCopier = kIssuerWarp + 1 + kEpilogueWarps;
  static constexpr int kExpanders = Base::kLoadsStrips ? 0 : 4 * kStrips;
  static constexpr int kStageCopiers = Base::kCanGather ? 4 : kExpanders;  // those that fill stages
  static constexpr int kThreads = (kFirstCopier + kStageCopiers + (kIsBlockScaled ? 1 : 0)) * isa::kWarpSize;
  static constexpr int kPendingRows = 64;  // what an unloader takes from tensor memory at once
  static constexpr int kHeldFp32Rows = 0;

  static constexpr Format kFormat = kGeometry.format();
  static constexpr int kScaleBlock = block_columns(kFormat);
  static constexpr int kLinesInStage = kIsBlockScaled ? Base::kStageDepth / kScaleBlock / kAtomColumns : 0;
  static constexpr uint32_t kScaleBufferColumns = kLinesInStage * (1 + kRowAtoms) * kAtomColumns;

  // The tensor cores release a stage or a chunk with one commit.
  using ScaleRing = device::ScaleRing<(1 + kRowAtoms) * kAtomRows, 1, device::ScaleOrder::kAtoms, 2>;
  static constexpr int kMaxSharedBytes = 227 * 1024;
  // The expanders' own ring, with a byte for each code of a stage.
  static constexpr int kCodeStages = 4;
  using Codes = uint8_t[kStrips][kCodeStages][kStripColumns * kBlockDepth];
  static constexpr int kPoolBytes =
      kMaxSharedBytes - (kStageCopiers > 0 ? 2048 : 1024) - kStrips * kStagingBuffers * kStagingBytes -
      (kIsBlockScaled ? sizeof(ScaleRing::Storage::words) : 0) - (kExpanders > 0 ? sizeof(Codes) : 0);
  using Ring = device::StageRing<kPoolBytes, 1, 1, 1 + kStageCopiers>;

  struct Shared {
    uint8_t pool[kPoolBytes];
    uint8_t staging[kStrips][kStagingBuffers][kStagingBytes];
    alignas(16) std::conditional_t<(kExpanders > 0), Codes, std::monostate> codes;
    std::conditional_t<kIsBlockScaled, ScaleRing::Storage, std::monostate> scales;
    Base::Queue::Storage queue;
    Ring::Barriers ring;
    isa::Barrier tile_wanted;
    isa::Barrier maps_ready[kMapSets];
    isa::Barrier sums_full[kSumBuffers], sums_empty[kSumBuffers];
    isa::Barrier chunk_full[kStagingBuffers], chunk_empty[kStagingBuffers];
    isa::TensorAddress tensor_memory;
  };

  // Only Hopper's loader does this.
  static constexpr bool kMayStartEarly = false;
  static RAGGEDMM_DEVICE bool starts_early(const Params& /*params*/) { return false; }

  // With those of a low-rank term, which the issuer cannot tell from the others.
  static RAGGEDMM_DEVICE int32_t stage_count(const Params& params, const Tile& tile) {
    return Base::block_count(tile) +
           static_cast<int32_t>(ceil_div<uint32_t>(Base::rank_in(params, tile), kBlockDepth));
  }

  static RAGGEDMM_DEVICE bool is_up(const Problem& problem, int strip) {
    return Base::has_up(problem) && strip == 1;
  }

  static RAGGEDMM_DEVICE uint32_t thread_in_strip() {
    return unloader_of(static_cast<uint32_t>(isa::thread_index()) / isa::kWarpSize) % 4 * isa::kWarpSize +
           isa::lane_index();
  }

  static_assert(kSumBuffers * kMaxRows + kScaleBuffers * kScaleBufferColumns <= kTensorColumns);
  static_assert(kMaxRows % kPendingRows == 0 && kMaxRows <= kRowAtoms * kAtomRows);
  static_assert(kPoolBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");
  static_assert(kPoolBytes >= 4 * stage_bytes(kMaxRows) && kPoolBytes < Ring::kSlots * stage_bytes(1));
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
};

}  // namespace raggedmm::sm100
