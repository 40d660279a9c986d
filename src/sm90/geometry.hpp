// The shape of a Hopper GEMM kernel. The host builds tensor maps from it, and the kernel its constants.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"
#include "core/steps.hpp"

namespace raggedmm::sm90 {

// Which dimension of an operand is contiguous: the reduction, or its rows or columns.
enum class Major : uint8_t { kK, kMN };

inline constexpr int kSwizzleBytes = 128;  // a line of every box in shared memory
inline constexpr int kBlockDepth = 64;     // the 16-bit values in a line: one stage's share of the reduction
inline constexpr int kMaxRows = 256;       // of a tile: the MMA's largest N
inline constexpr int kStripColumns = 64;   // a warpgroup's share of a tile: the MMA's M
inline constexpr int kWarpgroups = 2;      // that multiply, in each block

struct Geometry {
  DType dtype = DType::kBFloat16;
  Major left = Major::kK;
  Major right = Major::kK;
  bool ragged_depth = false;
  int cluster_size = 1;  // blocks that share the rows of `left`, each with its own columns
  Fusion fusion = Fusion::kNone;

  // A gathered row cannot be multicast.
  [[nodiscard]] constexpr bool can_gather() const {
    return fusion == Fusion::kActivation && cluster_size == 1;
  }
  // Gathering, and the activation's gradient, are each the work of a fourth warpgroup. Threads then start
  // with 128 registers, and ptxas refuses any one MMA that needs more.
  [[nodiscard]] constexpr bool has_fourth_warpgroup() const {
    return can_gather() || fusion == Fusion::kGradient;
  }
  [[nodiscard]] constexpr int max_rows() const { return has_fourth_warpgroup() ? 192 : kMaxRows; }
  // The rows that one TMA load of `left` brings. An MN-major box is one line wide.
  [[nodiscard]] constexpr int left_box_rows() const { return left == Major::kK ? 32 : 64; }
  // Tile heights are multiples of this. The wide epilogue is large, and is compiled once for each height.
  [[nodiscard]] constexpr int row_step(bool narrow_store) const {
    return narrow_store && left == Major::kK ? 16 : left_box_rows();
  }
  // A buffer in which part of a strip waits to be stored. Small ones leave room for a fifth stage of most
  // forward tiles. A weight gradient's tiles are all full height, and with small groups it is bound by
  // stores. The finishers of a fused product take 16 rows at a time.
  [[nodiscard]] constexpr int staging_bytes() const {
    if (fusion != Fusion::kNone) return 2048;
    return left == Major::kK ? 4096 : 8192;
  }
  [[nodiscard]] constexpr int staged_rows(DType out) const {
    return staging_bytes() / (kStripColumns * size_of(out));
  }
};

}  // namespace raggedmm::sm90
