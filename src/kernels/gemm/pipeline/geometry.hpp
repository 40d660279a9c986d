// The shape of a Hopper or Blackwell GEMM kernel. The host builds tensor maps from it, and the kernel its
// constants.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"
#include "core/format.hpp"
#include "core/steps.hpp"

namespace raggedmm::pipeline {

// Which dimension of an operand is contiguous: the reduction, or its rows or columns.
enum class Major : uint8_t { kK, kMN };

// How the operands reach the tensor cores.
enum class Method : uint8_t {
  kPlain,           // both are 16-bit
  kFp8,             // both are FP8, and a tile's rows are the MMA's N, as they are in all but the next
  kTallFp8,         // both are FP8, and the rows are its M
  kNibblesToFp8,    // `left` is FP8, and MXFP4 weights become FP8 in registers
  kExpandBytes,     // `left` is 16-bit, and 8-bit weights become that in registers
  kExpandNibbles,   // the same for 4-bit floats
  kExpandIntegers,  // and for INT4
  kExpandInStage,   // Blackwell's one way for those three: weights become 16-bit on their way into a stage
  kMxFp8,  // this and the rest are Blackwell's too: both operands have the format, and the MMA scales them
  kMxFp4,
  kNvFp4,
};

constexpr bool expands_4_bits(Method method) {
  return method == Method::kExpandNibbles || method == Method::kExpandIntegers;
}
// Whether 4-bit weights pass through registers.
constexpr bool widens_4_bits(Method method) {
  return expands_4_bits(method) || method == Method::kNibblesToFp8;
}

inline constexpr int kSwizzleBytes = 128;  // a line of a box in shared memory
inline constexpr int kBlockDepth = 64;     // the 16-bit values in a line
inline constexpr int kMmaRows = 64;        // the MMA's M
inline constexpr int kStrips = 2;          // of a block's columns
inline constexpr int kStripColumns = kMmaRows;

// For kernels whose stages hold their columns' scales: see sm90/staged_columns.cuh. All but the bits are
// bytes.
struct ScaleStaging {
  struct Part {
    int32_t room = 0;  // that a column has in a stage
    int32_t step = 0;  // along a row, from one stage to the next
    int32_t in_row = 0;
    int32_t size = 0;   // of one value
    int32_t piece = 0;  // that one copy may take. Zero if rows may start within a word
  };

  static constexpr int32_t kMaxBytes = 6 * 1024;

  Part scales, zero_points;
  int32_t block_bits = 0;
  int32_t bytes = 0;  // in a stage, with the scales of any FP8 rows

  [[nodiscard]] constexpr int32_t column_bytes() const { return scales.room + zero_points.room; }
  [[nodiscard]] constexpr int32_t columns_bytes() const { return kStrips * kStripColumns * column_bytes(); }
};

struct Geometry {
  DType dtype = DType::kBFloat16;  // of all that is 16-bit
  Major left = Major::kK;
  Major right = Major::kK;
  bool ragged_depth = false;
  int cluster_size = 1;  // blocks that share the rows of `left`, each with its own columns
  Fusion fusion = Fusion::kNone;
  Method method = Method::kPlain;
  bool is_blackwell = false;

  [[nodiscard]] constexpr bool is_tall() const { return method == Method::kTallFp8; }
  [[nodiscard]] constexpr bool quantizes_result() const { return is_tall() && fusion != Fusion::kNone; }
  // Of both operands, if the MMA scales them.
  [[nodiscard]] constexpr Format format() const {
    if (method == Method::kNvFp4) return Format::kNvFp4;
    if (method == Method::kMxFp4) return Format::kMxFp4;
    return method == Method::kMxFp8 ? Format::kMxFp8 : Format::kNone;
  }
  // Whether it can write its activations in that format.
  [[nodiscard]] constexpr bool writes_own_format() const {
    return fusion == Fusion::kActivation && is_block_scaled();
  }
  [[nodiscard]] constexpr bool expands() const {
    return method == Method::kExpandBytes || expands_4_bits(method);
  }
  // For an input gradient: a line of codes lies along the columns, and so the scales change with each k.
  [[nodiscard]] constexpr bool expands_across() const { return expands() && right == Major::kMN; }
  [[nodiscard]] constexpr bool loads_strips() const { return method != Method::kExpandInStage; }
  [[nodiscard]] constexpr bool has_plain_stages() const {
    return method == Method::kPlain || !loads_strips();
  }
  [[nodiscard]] constexpr bool is_block_scaled() const { return method >= Method::kMxFp8; }
  [[nodiscard]] constexpr bool left_has_nibbles() const { return method >= Method::kMxFp4; }
  [[nodiscard]] constexpr bool right_has_nibbles() const {
    return left_has_nibbles() || widens_4_bits(method);
  }
  [[nodiscard]] constexpr bool stages_columns() const {
    return method == Method::kExpandIntegers && !expands_across();
  }
  // For streaming 4-bit weights, which must be fetched in whole lines, and spend little time on each.
  [[nodiscard]] constexpr bool has_deep_stages() const { return expands_4_bits(method) && cluster_size == 1; }

  // Expanding those is one long chain of instructions, so an SM needs more warps than one block has.
  [[nodiscard]] constexpr int blocks_per_sm() const { return has_deep_stages() ? 2 : 1; }
  // Those that multiply. Each has a strip, or 64 rows of a tall tile.
  [[nodiscard]] constexpr int warpgroups() const { return is_tall() ? 3 : kStrips; }

  // One stage's share of the reduction, and its bytes in a line of a strip. `left` has panels of whole lines.
  [[nodiscard]] constexpr int stage_depth() const {
    if (has_plain_stages()) return kBlockDepth;
    return has_deep_stages() || left_has_nibbles() ? 2 * kFp8Block : kFp8Block;
  }
  [[nodiscard]] constexpr int strip_line_bytes() const {
    if (expands_across()) return kStrips * kStripColumns / (right_has_nibbles() ? 2 : 1);
    return widens_4_bits(method) ? stage_depth() / 2 : kSwizzleBytes;
  }
  // Lines that lie across the reduction serve both strips, which halves TMA's requests.
  [[nodiscard]] constexpr int strip_lines() const { return expands_across() ? stage_depth() : kStripColumns; }
  [[nodiscard]] constexpr int left_panels() const { return expands() ? stage_depth() / kBlockDepth : 1; }

  // Whether a rounded strip waits in registers during the next tile. If not, staging has room for all of it.
  [[nodiscard]] constexpr bool holds_strips() const { return method != Method::kNibblesToFp8; }

  // What may follow a tile's own stages: those of a low-rank term, and those of the output that it adds to.
  [[nodiscard]] constexpr bool takes_low_rank() const {
    return left == Major::kK && (has_plain_stages() || expands());
  }
  [[nodiscard]] constexpr bool can_load_old(DType out) const {
    return !is_blackwell && method == Method::kPlain && fusion == Fusion::kNone &&
           (out == dtype || ragged_depth);
  }

  // Single blocks take small groups, whose stores matter little.
  [[nodiscard]] constexpr bool can_store_columns() const {
    return can_load_old(dtype) && left == Major::kK && cluster_size == 2;
  }

  // Its epilogue fetches the 16-bit values that it adds to.
  [[nodiscard]] constexpr bool fetches_old(DType out) const {
    return out == dtype &&
           (is_blackwell ? fusion == Fusion::kNone && loads_strips() : is_tall() && ragged_depth);
  }

  // A gathered row cannot be multicast.
  [[nodiscard]] constexpr bool can_gather() const {
    return fusion == Fusion::kActivation && cluster_size == 1 && method == Method::kPlain;
  }
  // Gathering, and the activation's gradient, are each the work of a fourth warpgroup. Threads then start
  // with 128 registers, and ptxas refuses any one MMA that needs more.
  [[nodiscard]] constexpr bool has_fourth_warpgroup() const {
    return can_gather() || fusion == Fusion::kGradient;
  }
  // What the registers allow, or tensor memory. Scaling needs room beside the sums.
  [[nodiscard]] constexpr int max_rows() const {
    if (is_blackwell) return method == Method::kPlain ? 256 : 192;
    if (expands_across()) return 192;
    if (method == Method::kPlain) return has_fourth_warpgroup() ? 192 : 256;
    if (expands_4_bits(method)) return has_deep_stages() ? 32 : 192;
    return is_tall() ? warpgroups() * kMmaRows : 128;
  }
  // The rows that one TMA load of `left` brings. An MN-major box is one line wide.
  [[nodiscard]] constexpr int left_box_rows() const {
    if (has_deep_stages()) return 16;
    return left == Major::kK && !is_tall() ? 32 : 64;
  }
  // Tile heights are multiples of this. On Hopper the other epilogues and the expanders are large, and are
  // compiled once for each height.
  [[nodiscard]] constexpr int row_step(bool overwrites_16_bits) const {
    if (is_tall()) return kMmaRows;
    if (method == Method::kNibblesToFp8) return left_box_rows();
    // Each block of a Blackwell pair holds half of the rows, which must be whole lines if they are MN-major.
    if (is_blackwell && left == Major::kMN) return cluster_size * left_box_rows();
    return (overwrites_16_bits || is_blackwell) && left == Major::kK && (!expands() || cluster_size == 1)
               ? 16
               : left_box_rows();
  }
  // A buffer in which part of a strip waits to be stored. Small ones leave room for a fifth stage of most
  // forward tiles. A weight gradient's tiles are all full height, and with small groups it is bound by
  // stores. Epilogue warps, and the warps of a tall tile, take 16 rows at a time.
  [[nodiscard]] constexpr int staging_bytes() const {
    if (fusion != Fusion::kNone || is_tall()) return 2048;
    return left == Major::kK ? 4096 : 8192;
  }
  // Of each warpgroup. A tall tile's warps each have one for every strip that they store.
  [[nodiscard]] constexpr int staging_buffers() const {
    if (!holds_strips()) return max_rows() / staged_rows(dtype);
    if (fusion != Fusion::kNone) return 4;
    return is_tall() ? 4 * kStrips : 2 / blocks_per_sm();
  }
  // Where four stages barely fit, the ring of scales is short.
  [[nodiscard]] constexpr int scale_chunks() const {
    return has_deep_stages() || method == Method::kNibblesToFp8 ? 2 : 4;
  }
  // A tall tile's loop is unrolled over a chunk. A ragged reduction may be short, and has more scales in a
  // line.
  [[nodiscard]] constexpr int lines_in_scale_chunk() const {
    if (!is_tall()) return 8;
    return ragged_depth ? 2 : 4;
  }
  [[nodiscard]] constexpr int staged_rows(DType out) const {
    return staging_bytes() / (is_tall() ? kSwizzleBytes : kMmaRows * size_of(out));
  }
};

}  // namespace raggedmm::pipeline
