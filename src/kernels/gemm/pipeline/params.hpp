// What the host passes to a Hopper or Blackwell GEMM kernel.
#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "core/quantized.hpp"
#include "core/schedule.hpp"
#include "core/steps.hpp"
#include "core/tensor_map.hpp"
#include "kernels/gemm/pipeline/geometry.hpp"

namespace raggedmm::pipeline {

enum class StorePath : int32_t {
  k16Bit,    // 16-bit, by TMA, hidden behind the next tile's MMAs
  kFp32,     // FP32, by TMA
  kFp32Add,  // FP32, added by TMA
  kScatter,  // element by element: any strides
  kColumns,  // 16-bit, where each column is contiguous
};

constexpr bool is_by_tma(StorePath path) { return path < StorePath::kScatter; }

// A store must stop at its group's last row, but TMA clips only at the edge of a map. So the output's map
// has three dimensions for its rows, with pitch s:
//
//   extent  kClipExtent   rows + 1     kClipExtent + 1
//   stride  s             s            kClipWrapStride - s
//   start   extent - n    row + n      kClipExtent
//
// Row i of the box then lands at (row + i) s + 2^64, which wraps, and rows from n on leave the first
// dimension and are dropped. One constant map serves every group.
inline constexpr int32_t kClipExtent = 1 << 30;
inline constexpr int64_t kClipWrapStride = int64_t{1} << 34;

// For lists, each block has this many sets of slots, for a map of each operand and of the output or `up`.
inline constexpr int kMapSets = 8;
inline constexpr int kMapsInSet = 3;

// A stage of an output's old values has this much of each strip: one box, or two of FP32 side by side.
inline constexpr int kOldStripBytes = 16 * 1024;
constexpr int old_rows_in_stage(bool is_fp32) { return kOldStripBytes / kSwizzleBytes / (is_fp32 ? 2 : 1); }

struct Params {
  // (k, row or column, slab) if K-major, and (row or column, k, slab) if not. Where the groups split a
  // 16-bit reduction, the last dimension counts k again: it takes the group's start, and a negative k reads
  // zeros. The map of a list is only a pattern. The maps lie in the order of Role.
  TensorMap left, right;
  union {
    TensorMap out;  // (column, the three above, slab)
    TensorMap up;   // for a fused kernel, which stores without TMA. It must follow `right`
  };
  TensorMap old;  // `out` again, with the boxes of kOldStripBytes
  TensorMap low_rank_left, low_rank_right, low_rank_up;
  Problem problem;
  int32_t rank;  // of the low-rank term, or zero
  TileShape tile_shape;
  CachePolicy left_policy, right_policy, out_policy;
  int32_t* tile_counter;  // zero at launch; null for a round-robin schedule
  void* map_slots;        // null unless there are lists
  uint32_t* error_word;
  StorePath store_path;
  bool loads_old_output;  // it comes through the ring, and joins the sums before they are stored
  bool starts_early;      // only `left` comes from the previous kernel, so the rest need not wait for it
  // For a fused product.
  ActivationStep step;
  const int32_t* left_rows;  // if not null, the row of `left` that each row of the product takes
  Matrix out_scales;         // if `out` takes the activations' codes
  Rounding out_rounding;
  // For quantized operands.
  OperandScales scales;
  ScaleStaging staging;
  bool are_scales_skewed;         // some row of the weights' one-byte scales is not aligned to 4 bytes
  const float* out_global_scale;  // of NVFP4 codes in `out`
};

}  // namespace raggedmm::pipeline
