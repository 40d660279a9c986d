// The shape of a portable GEMM kernel, and its arguments.
#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "core/quantized.hpp"
#include "core/schedule.hpp"
#include "core/steps.hpp"

namespace raggedmm::portable {

inline constexpr int kMaxSharedBytes = 99 * 1024;  // of a block on an RTX card or an L40S
inline constexpr int kBlocksPerSm = 2;             // where they fit; elsewhere they run in turn
inline constexpr int kShortRows = 32;

struct Geometry {
  DType dtype = DType::kBFloat16;
  int max_rows = 0;
  bool expands = false;  // quantized operands
  Fusion fusion = Fusion::kNone;

  [[nodiscard]] constexpr bool is_fp32() const { return dtype == DType::kFloat32; }
  [[nodiscard]] constexpr bool is_short() const { return max_rows == kShortRows; }
  // The others take only a `left` whose rows are dense.
  [[nodiscard]] constexpr bool takes_any_layout() const {
    return !is_short() && !expands && fusion == Fusion::kNone;
  }
  // The tall kernel that expands has no registers for one more loop.
  [[nodiscard]] constexpr bool takes_ragged_depth() const {
    return expands ? is_short() && dtype == DType::kBFloat16 : takes_any_layout();
  }
  [[nodiscard]] constexpr int columns() const { return is_fp32() ? max_rows : 128; }
  [[nodiscard]] constexpr int row_step() const { return is_fp32() ? 1 : 16; }
};

struct Params {
  Problem problem;
  TileShape tile_shape;
  uint32_t* error_word;
  OperandScales scales;
  bool is_left_k_major, is_right_k_major;
  ActivationStep step;  // for a fused product
};

}  // namespace raggedmm::portable
