// The gatherers: a warpgroup that brings a tile's rows of `left` from scattered places. It fills the same
// stages as the loader, which then brings only the strips.
#pragma once

#include <cstdint>

#include "kernels/gemm/pipeline/loader.cuh"
#include "kernels/isa/thread_copies.cuh"

namespace raggedmm::pipeline {

// Eight threads copy a line, and so the warpgroup copies 16 lines at a time.
template <class Config>
class Gatherer {
 public:
  RAGGEDMM_DEVICE Gatherer(const Params& params, Config::Shared& shared, int index)
      : params_(params), shared_(shared), ring_(shared.ring, 1 + index) {}

  RAGGEDMM_DEVICE void load(const Tile& tile) {
    const uint32_t piece = thread_in_warpgroup() % kPiecesInLine;
    const auto line = static_cast<int32_t>(thread_in_warpgroup() / kPiecesInLine);
    // These stay in registers: shared memory answers slowly while MMAs read it. A row past the tile's end
    // repeats its last, and only reaches sums that are dropped.
    uint32_t sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      sources[pass] = params_.left_rows[tile.first_row + std::min(pass * kPassRows + line, tile.rows - 1)];

    const auto pitch = static_cast<uint32_t>(params_.problem.left.row_stride * sizeof(uint16_t));
#pragma unroll 1
    for (int32_t first_k = 0; first_k < tile.depth; first_k += kBlockDepth) {
      isa::sync_warp();
      const auto stage = ring_.acquire(Config::stage_bytes(tile.rows));
      const int32_t k = first_k + static_cast<int32_t>(piece) * kPieceElements;
      const auto* from = static_cast<const uint8_t*>(params_.problem.left.data) + k * sizeof(uint16_t);
      const isa::SharedAddress to = isa::shared_address(shared_.pool) + stage.offset + Config::kLeftOffset +
                                    swizzled(line, piece * kPieceBytes);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass * kPassRows >= tile.rows) break;
        isa::copy_or_zero(to + pass * kPassRows * kSwizzleBytes, from + uint64_t{sources[pass]} * pitch,
                          k < tile.depth);
      }
      isa::arrive_after_thread_copies(stage.full);
    }
    pass_low_rank_stages<Config>(params_, tile, ring_);
  }

 private:
  static constexpr int kPieceBytes = 16;
  static constexpr int kPieceElements = kPieceBytes / sizeof(uint16_t);
  static constexpr int kPiecesInLine = kSwizzleBytes / kPieceBytes;
  static constexpr int kPassRows = isa::kWarpgroupSize / kPiecesInLine;
  static constexpr int kPasses = Config::kMaxRows / kPassRows;

  const Params& params_;
  Config::Shared& shared_;
  Config::Ring::Producer ring_;
};

}  // namespace raggedmm::pipeline
