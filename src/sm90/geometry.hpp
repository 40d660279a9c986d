// The shape of a Hopper GEMM kernel. The host builds tensor maps from it, and the kernel its constants.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"

#ifndef X_BOX
#define X_BOX 32
#endif
#ifndef X_STORE
#define X_STORE 64
#endif

namespace raggedmm::sm90 {

// Which dimension of an operand is contiguous: the reduction, or its rows or columns.
enum class Major : uint8_t { kK, kMN };

inline constexpr int kSwizzleBytes = 128;  // a line of every box in shared memory
inline constexpr int kBlockDepth = 64;     // the 16-bit values in a line: one stage's share of the reduction
inline constexpr int kStripColumns = 64;   // a warpgroup's share of a tile: the MMA's M
inline constexpr int kWarpgroups = 2;      // that multiply, in each block

struct Geometry {
  DType dtype = DType::kBFloat16;
  Major left = Major::kK;
  Major right = Major::kK;
  bool ragged_depth = false;
  int max_rows = 0;      // the MMA's largest N
  int cluster_size = 0;  // blocks that share the rows of `left`, each with its own columns

  // A short kernel takes half an SM, so that the next kernel can start beside it.
  [[nodiscard]] constexpr bool is_short() const { return max_rows <= 64; }
  [[nodiscard]] constexpr int tile_columns() const { return cluster_size * kWarpgroups * kStripColumns; }
  // Tile heights are multiples of this. An MN-major box is one line wide; the wide epilogue is large, and is
  // compiled once for each height.
  [[nodiscard]] constexpr int row_step(bool narrow_store) const {
    if (left == Major::kMN) return 64;
    return narrow_store ? 16 : 32;
  }
  // The rows that one TMA load of `left` brings.
  [[nodiscard]] constexpr int left_box_rows() const {
    if (left == Major::kMN) return 64;
    return is_short() ? 16 : X_BOX;
  }
  // The rows that one TMA store writes: a staging buffer holds half as many in FP32.
  [[nodiscard]] constexpr int store_rows(DType out) const { return (is_short() ? 32 : X_STORE) * 2 / size_of(out); }
};

}  // namespace raggedmm::sm90
