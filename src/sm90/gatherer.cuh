// The gatherers: warps that bring a tile's rows of `left` from scattered places, which Hopper's TMA cannot
// do. They fill the same stages as the loader, which then brings only the strips.
#pragma once

#include <cstdint>

#include "isa/thread_copies.cuh"
#include "sm90/config.cuh"
#include "sm90/params.hpp"

namespace raggedmm::sm90 {

// Eight lanes copy a line. The warps take turns at batches of 16 rows, in which a lane has four in a row.
template <class Config>
class Gatherer {
 public:
  RAGGEDMM_DEVICE Gatherer(const FusedParams& params, Config::Shared& shared, int index)
      : params_(params), shared_(shared), ring_(shared.ring, 1 + index), index_(index) {}

  RAGGEDMM_DEVICE void load(const Tile& tile) {
    auto& sources = shared_.extra.sources[index_];
    const int batches = (tile.rows - index_ * kBatchRows + kTurnRows - 1) / kTurnRows;
    // Rows past the tile's end repeat its last. They only reach sums that are dropped.
#pragma unroll
    for (int i = isa::lane_index(); i < kMaxRows / Config::kGatherers; i += isa::kWarpSize) {
      const int row = i / kBatchRows * kTurnRows + index_ * kBatchRows + i % kBatchRows;
      sources[i] = params_.left_rows[tile.first_row + std::min(row, tile.rows - 1)];
    }

    const uint32_t piece = isa::lane_index() % kPiecesInLine;
    const uint32_t line = index_ * kBatchRows + isa::lane_index() / kPiecesInLine * kLaneRows;
    const auto pitch = static_cast<uint32_t>(params_.problem.left.row_stride * sizeof(uint16_t));
#pragma unroll 1
    for (int32_t k = piece * kPieceElements, blocks = Config::block_count(tile); blocks > 0;
         --blocks, k += kBlockDepth) {
      isa::sync_warp();
      const auto stage = ring_.acquire(Config::stage_bytes(tile.rows));
      const auto* from = static_cast<const uint8_t*>(params_.problem.left.data) + k * sizeof(uint16_t);
      isa::SharedAddress to = isa::shared_address(shared_.pool) + stage.offset + Config::kLeftOffset +
                              swizzled(line, piece * kPieceBytes);
#pragma unroll 2
      for (int batch = 0; batch < batches; ++batch, to += kTurnRows * kSwizzleBytes) {
        const auto own = reinterpret_cast<const Sources&>(sources[batch * kBatchRows + line % kBatchRows]);
#pragma unroll
        for (uint32_t i = 0; i < kLaneRows; ++i) {
          isa::copy_or_zero<kPieceBytes>((to ^ i * kPieceBytes) + i * kSwizzleBytes,
                                         from + uint64_t{own.rows[i]} * pitch, k < tile.depth);
        }
      }
      isa::arrive_after_thread_copies(shared_.ring.full[stage.slot]);
    }
    isa::sync_warp();
  }

  // Shared memory must outlive the copies.
  RAGGEDMM_DEVICE void drain() const {
    isa::commit_thread_copies();
    isa::wait_for_thread_copies<0>();
  }

 private:
  static constexpr int kPieceBytes = 16;
  static constexpr int kPieceElements = kPieceBytes / sizeof(uint16_t);
  static constexpr int kPiecesInLine = kSwizzleBytes / kPieceBytes;
  static constexpr int kLaneRows = 4;
  static constexpr int kBatchRows = kLaneRows * isa::kWarpSize / kPiecesInLine;
  static constexpr int kTurnRows = kBatchRows * Config::kGatherers;

  struct alignas(16) Sources {
    uint32_t rows[kLaneRows];
  };

  const FusedParams& params_;
  Config::Shared& shared_;
  Config::Ring::Producer ring_;
  int index_;
};

}  // namespace raggedmm::sm90
