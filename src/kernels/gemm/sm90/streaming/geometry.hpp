// The shape of a streaming kernel: Hopper's kernel for groups of few rows, whose time goes into reading
// weights.
//
// Its columns come in twos, and a thread has both: a feature's gate and its up, or else two neighbours. A
// strip holds a box of either half.
#pragma once

#include <cstdint>

#include "kernels/gemm/pipeline/geometry.hpp"

namespace raggedmm::streaming {

using pipeline::kStrips, pipeline::kSwizzleBytes, pipeline::Method;

inline constexpr int kHalves = 2;
inline constexpr int kStripFeatures = 32;  // the lines of a box
inline constexpr int kStripBytes = kHalves * kStripFeatures * kSwizzleBytes;
inline constexpr int kRowStep = 8;  // the MMA's N
inline constexpr int kBlocksPerSm = 2;

// A block with one strip is for the few tokens that could not fill the GPU otherwise.
constexpr int max_rows(int strips) { return 16 * strips; }

struct Geometry {
  DType dtype = DType::kBFloat16;  // of all that is 16-bit
  Method method = Method::kPlain;

  [[nodiscard]] constexpr bool is_fp8() const {
    return method == Method::kFp8 || method == Method::kNibblesToFp8;
  }
  [[nodiscard]] constexpr bool stages_columns() const { return pipeline::widens_4_bits(method); }
  // A stage has one line of each column.
  [[nodiscard]] constexpr int stage_depth() const {
    if (method == Method::kPlain) return pipeline::kBlockDepth;
    return pipeline::widens_4_bits(method) ? 2 * kSwizzleBytes : kSwizzleBytes;
  }
};

}  // namespace raggedmm::streaming
