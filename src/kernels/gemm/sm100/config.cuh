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

// The warps. The first eight store the sums, four of them for each strip.
inline constexpr int kEpilogueWarps = 4 * kStrips;
inline constexpr int kLoaderWarp = kEpilogueWarps;
inline constexpr int kSchedulerWarp = kEpilogueWarps + 1;
inline constexpr int kMapUpdaterWarp = kEpilogueWarps + 2;
inline constexpr int kIssuerWarp = kEpilogueWarps + 3;
inline constexpr int kScaleLoaderWarp = kEpilogueWarps + 4;

// Tensor memory has a lane for each of the block's columns. Its own columns hold two tiles' sums, with one
// for each row, and then two stages' scales.
inline constexpr uint32_t kTensorColumns = 512;
inline constexpr uint32_t kSumBuffers = 2;
inline constexpr uint32_t kScaleBuffers = 2;

// A line of the ring of scales is an atom for the strips, and then those for the rows.
inline constexpr int kRowAtoms = 2;

// A warp reaches only the 32 lanes of its index modulo 4. This is which 16 of the 128 it stores.
RAGGEDMM_DEVICE uint32_t epilogue_warp_of(uint32_t warp) { return warp % 4 * 2 + warp / 4; }

template <Geometry kGeometry>
struct Config : Layout<kGeometry> {
  using Base = Layout<kGeometry>;
  using Base::kIsQuantized, Base::kMaxRows, Base::kStagingBuffers, Base::kStagingBytes, Base::stage_bytes;

  static constexpr int kThreads = (kIsQuantized ? kScaleLoaderWarp + 1 : kScaleLoaderWarp) * isa::kWarpSize;
  static constexpr int kPendingRows = 64;  // what an epilogue warp takes from tensor memory at once
  static constexpr int kHeldFp32Rows = 0;

  static constexpr Format kFormat = [] {
    if (kGeometry.method == Method::kNvFp4) return Format::kNvFp4;
    if (kGeometry.method == Method::kMxFp4) return Format::kMxFp4;
    return kGeometry.method == Method::kMxFp8 ? Format::kMxFp8 : Format::kNone;
  }();
  static constexpr int kScaleBlock = block_columns(kFormat);
  static constexpr int kLinesInStage = kIsQuantized ? Base::kStageDepth / kScaleBlock / kAtomColumns : 0;
  static constexpr uint32_t kScaleBufferColumns = kLinesInStage * (1 + kRowAtoms) * kAtomColumns;

  // The tensor cores release a stage or a chunk with one commit.
  using ScaleRing = device::ScaleRing<(1 + kRowAtoms) * kAtomRows, 1, device::ScaleOrder::kAtoms, 2>;
  static constexpr int kMaxSharedBytes = 227 * 1024;
  static constexpr int kPoolBytes = kMaxSharedBytes - 1024 - kStrips * kStagingBuffers * kStagingBytes -
                                    (kIsQuantized ? sizeof(ScaleRing::Storage::words) : 0);
  using Ring = device::StageRing<kPoolBytes, 1, 1, 1>;

  struct Shared {
    uint8_t pool[kPoolBytes];
    uint8_t staging[kStrips][kStagingBuffers][kStagingBytes];
    std::conditional_t<kIsQuantized, ScaleRing::Storage, std::monostate> scales;
    Base::Queue::Storage queue;
    Ring::Barriers ring;
    isa::Barrier tile_wanted;
    isa::Barrier maps_ready[kMapSets];
    isa::Barrier sums_full[kSumBuffers], sums_empty[kSumBuffers];
    isa::TensorAddress tensor_memory;
  };

  // Only Hopper's loader does these.
  static constexpr bool kMayStartEarly = false;
  static RAGGEDMM_DEVICE bool starts_early(const Params& /*params*/) { return false; }
  static RAGGEDMM_DEVICE bool gathers(const Params& /*params*/) { return false; }

  static RAGGEDMM_DEVICE uint32_t thread_in_strip() {
    return epilogue_warp_of(static_cast<uint32_t>(isa::thread_index()) / isa::kWarpSize) % 4 *
               isa::kWarpSize +
           isa::lane_index();
  }

  static_assert(kSumBuffers * kMaxRows + kScaleBuffers * kScaleBufferColumns <= kTensorColumns);
  static_assert(kMaxRows % kPendingRows == 0 && kMaxRows <= kRowAtoms * kAtomRows);
  static_assert(kPoolBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");
  static_assert(kPoolBytes >= 4 * stage_bytes(kMaxRows) && kPoolBytes < Ring::kSlots * stage_bytes(1));
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
};

}  // namespace raggedmm::sm100
