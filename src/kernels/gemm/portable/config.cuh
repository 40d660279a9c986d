// Everything that a portable MMA kernel knows at compile time, and the layout of its operands.
#pragma once

#include <cstdint>

#include "kernels/device/swizzled.cuh"
#include "kernels/gemm/portable/geometry.hpp"
#include "kernels/isa/memory.cuh"

namespace raggedmm::portable {

using device::swizzled;

inline constexpr int kThreads = 128;
inline constexpr int kPieceSize = 16;  // the bytes of one copy
inline constexpr int kLineBytes = 128;
inline constexpr int kLineValues = kLineBytes / sizeof(uint16_t);  // and a stage's share of the reduction
inline constexpr int kBoxBytes = kLineValues * kLineBytes;
inline constexpr int kSquare = 16;  // the side of an MMA's A, and of a pair of its B
inline constexpr int kSteps = kLineValues / kSquare;

// A panel is one operand's part of a stage. If K-major, it has a line for each row or column. If not, it has
// a box for each 64 of those, with a line for each k.
template <Geometry kGeometry>
struct Config {
  static constexpr DType kDType = kGeometry.dtype;
  static constexpr bool kExpands = kGeometry.expands;
  static constexpr Fusion kFusion = kGeometry.fusion;
  static constexpr bool kTakesAnyLayout = kGeometry.takes_any_layout();
  static constexpr bool kTakesRaggedDepth = kGeometry.takes_ragged_depth();
  static constexpr int kRows = kGeometry.max_rows;
  static constexpr int kColumns = kGeometry.columns();

  // The four warps cut a tile into quarters, or a flat one into strips.
  static constexpr int kWarpsAcross = kRows == kColumns ? 2 : 4;
  static constexpr int kWarpRows = kRows * kWarpsAcross / 4;
  static constexpr int kWarpColumns = kColumns / kWarpsAcross;
  static RAGGEDMM_DEVICE uint32_t warp() {
    return static_cast<uint32_t>(isa::thread_index()) / isa::kWarpSize;
  }
  static RAGGEDMM_DEVICE uint32_t first_row() {
    return warp() / kWarpsAcross % (4 / kWarpsAcross) * kWarpRows;
  }
  static RAGGEDMM_DEVICE uint32_t first_column() { return warp() % kWarpsAcross * kWarpColumns; }

  // Whether the tile's second 64 columns are its first ones again, from `up`.
  static RAGGEDMM_DEVICE bool has_up(const Problem& problem) {
    return kFusion == Fusion::kActivation && problem.has_up;
  }
  static RAGGEDMM_DEVICE int32_t strip_column(const Problem& problem, const Tile& tile, int strip) {
    return tile.first_column + (has_up(problem) ? 0 : strip * kLineValues);
  }

  static constexpr int kRightOffset = kRows * kLineBytes;
  static constexpr int kStageBytes = (kRows + kColumns) * kLineBytes;
  // Codes travel in stages of their own, whose `right` takes half the room, and are expanded into one more.
  static constexpr int kRingStageBytes = kExpands ? kRightOffset + kColumns * kLineValues : kStageBytes;
  static constexpr int kStages = kRows == kColumns ? 3 : 4;
  static constexpr int kRingBytes = kStages * kRingStageBytes;

  struct Shared {
    uint8_t bytes[kRingBytes + (kExpands ? kStageBytes : 0)];
  };
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
};

}  // namespace raggedmm::portable
