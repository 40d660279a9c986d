// The row loader: a warp that brings a tile's rows from wherever they lie, and no others. What a stage holds
// past them only reaches sums that are dropped.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/gemm/sm90/streaming/config.cuh"
#include "kernels/isa/thread_copies.cuh"

namespace raggedmm::streaming {

// Eight lanes copy a line, and so the warp copies four rows at a time.
template <class Config>
class RowLoader {
 public:
  RAGGEDMM_DEVICE RowLoader(const Params& params, Config::Shared& shared)
      : params_(params), shared_(shared), ring_(shared.ring, 1) {}

  RAGGEDMM_DEVICE void take(const Product& product, const Tile& tile) {
    if (tile.depth == 0) return;
    const typename Config::Stage layout(product, product.strips, tile.rows);
    int32_t source = tile.first_row + std::min(isa::lane_index(), tile.rows - 1);
    if (product.left_rows != nullptr) source = product.left_rows[source];
    const Matrix& left = product.problem.left;
    const uint8_t* rows[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      rows[turn] = static_cast<const uint8_t*>(left.data) +
                   left.offset(tile.group, isa::shuffle(source, turn * kRowsInTurn + line()), 0) *
                       Config::kLeftElementBytes;
    }
    const Matrix& scales = product.left_scales.blocks;

    const typename Config::Passes passes(params_, product, tile);
#pragma unroll 1
    for (int32_t feature = passes.first; feature < passes.end; feature += passes.step) {
#pragma unroll 1
      for (int32_t k = 0; k < tile.depth; k += Config::kStageDepth) {
        isa::sync_warp();
        const auto stage = ring_.acquire(layout.bytes);
        const isa::SharedAddress to = isa::shared_address(shared_.pool) + stage.offset;
        copy_stage(rows, tile, k, to + layout.left, layout.panel_bytes);
#pragma unroll
        for (int panel = 0; panel < Config::kLeftPanels && Config::kIsFp8; ++panel) {
          if (panel > 0 && k + panel * kFp8Block >= tile.depth) break;
          isa::copy_words<1>(to + layout.left_scales + (panel * kMaxRows + isa::lane_index()) * sizeof(float),
                             static_cast<const float*>(scales.data) +
                                 scales.offset(tile.group, source, k / kFp8Block + panel),
                             sizeof(float));
        }
        isa::arrive_after_thread_copies(stage.full);
      }
    }
  }

 private:
  static constexpr int kPieceBytes = 16;
  static constexpr int kPiecesInLine = kSwizzleBytes / kPieceBytes;
  static constexpr int kPieceElements = kPieceBytes / Config::kLeftElementBytes;
  static constexpr int kRowsInTurn = isa::kWarpSize / kPiecesInLine;
  static constexpr int kTurns = kMaxRows / kRowsInTurn;

  static RAGGEDMM_DEVICE int32_t line() { return isa::lane_index() / kPiecesInLine; }

  static RAGGEDMM_DEVICE void copy_stage(const uint8_t* const (&rows)[kTurns], const Tile& tile,
                                         int32_t first_k, isa::SharedAddress to, uint32_t panel_bytes) {
    const int32_t piece = isa::lane_index() % kPiecesInLine;
    const int32_t k = first_k + piece * kPieceElements;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int32_t row = turn * kRowsInTurn + line();
      if (row >= tile.rows) break;
#pragma unroll
      for (int panel = 0; panel < Config::kLeftPanels; ++panel) {
        isa::copy_or_zero(
            to + panel * panel_bytes + swizzled(row, piece * kPieceBytes),
            rows[turn] + static_cast<uint32_t>(k) * Config::kLeftElementBytes + panel * kSwizzleBytes,
            k + panel * kPiecesInLine * kPieceElements < tile.depth);
      }
    }
  }

  const Params& params_;
  Config::Shared& shared_;
  Config::Ring::Producer ring_;
};

}  // namespace raggedmm::streaming
