// The mainloop for FP8 operands and tall tiles. The rows are the MMA's M, so that a thread has only two of
// them, and needs only two of their scales. Its sums have the bits of Fp8Mainloop's.
//
// A warpgroup has 64 of the rows, and both strips. Waiting for a block's product and scaling it takes twice
// as long as its MMAs, so it takes three warpgroups to keep the tensor cores busy, with no time to spare. A
// branch costs as much as ten multiply-adds. So only one lies between a block's scaling and the next one's
// MMAs, and the rest is done beside the MMAs.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/gemm/sm90/fp8_mainloop.cuh"
#include "kernels/gemm/sm90/ragged_edges.cuh"
#include "kernels/gemm/sm90/tall_scales.cuh"

namespace raggedmm::sm90 {

template <class Config>
class TallMainloop {
 public:
  RAGGEDMM_DEVICE TallMainloop(const Params& params, Config::Shared& shared, int warpgroup)
      : has_squares_(has_square_blocks(params.scales.right.format)),
        pool_(shared.pool),
        ring_(shared.ring),
        scales_(shared.scales),
        place_(ScaleRing::place_of_row(Config::kFirstRowScale + warpgroup * kMmaRows + column_of_sum(0))),
        rows_(isa::shared_address(shared.pool) + Config::kLeftOffset + warpgroup * kMmaRows * kSwizzleBytes),
        strips_(isa::shared_address(shared.pool)) {}

  // Calls meanwhile() at least once, and where it can, beside MMAs.
  template <class Meanwhile>
  RAGGEDMM_DEVICE void multiply(const Tile& tile, TallSums& sums, const Meanwhile& meanwhile) {
    if (tile.depth == 0) return meanwhile();
    has_squares_ ? multiply<Scales<true>>(tile, sums, meanwhile)
                 : multiply<Scales<false>>(tile, sums, meanwhile);
  }

  RAGGEDMM_DEVICE void skip(const Tile& tile) {
    skip_fp8_tile<Config>(tile, ring_, scales_, [](bool /*is_last*/) {});
  }

 private:
  using ScaleRing = Config::ScaleRing;
  static constexpr bool kIsRagged = Config::kHasRaggedCodes;
  static constexpr int kLines = ScaleRing::kChunkLines;
  static constexpr int kLeastPlainCodes = kIsRagged ? kFp8Block : 1;  // in a block that needs no cutting
  template <bool kHasSquares>
  using Scales =
      std::conditional_t<kIsRagged, RaggedScales<Config, kHasSquares>, RowScales<Config, kHasSquares>>;

  template <class OwnScales, class Meanwhile>
  RAGGEDMM_DEVICE void multiply(const Tile& tile, TallSums& sums, const Meanwhile& meanwhile) {
    const uint32_t stage_bytes = isa::warp_uniform(Config::stage_bytes(tile.rows));
    // The group's own codes, counted from the block's start.
    const int32_t begin = Config::leading_codes(tile);
    int32_t end = begin + tile.depth;
    uint32_t stage = ring_.wait(stage_bytes);
    cut_edges(stage, stage_bytes, begin, end);
    TallSums product = {};
#pragma unroll 1
    while (end > 0) {
      const uint32_t* chunk = nullptr;
      OwnScales scales;
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        start_fp8_block(product, rows_, strips_, stage);
        if (line == 0) {
          meanwhile();
          chunk = scales_.wait_for_chunk();
        }
        scales.read(chunk, line, place_);
        stage = ring_.next_offset(stage_bytes);
        end -= kFp8Block;

        isa::wgmma_wait<0>();
        isa::pin(product);
        ring_.template release<0>();
        const bool is_ready = ring_.try_next(end >= kLeastPlainCodes);
        scales.add(product, sums);
        end_chunk_if(line == kLines - 1);

        if (!is_ready) [[unlikely]] {
          if (end <= 0) {
            end_chunk_if(line < kLines - 1);
            break;
          }
          ring_.wait_for_next();
          cut_edges(stage, stage_bytes, 0, end);
        }
        ring_.wait(stage_bytes, true);
      }
    }
  }

  RAGGEDMM_DEVICE void end_chunk_if(bool ends) {
    if (ends) scales_.end_chunk();
  }

  RAGGEDMM_DEVICE void cut_edges(uint32_t stage, uint32_t stage_bytes, int32_t begin, int32_t end) const {
    if constexpr (kIsRagged) {
      if (begin > 0 || end < kFp8Block) clear_other_groups<Config>(pool_, stage, stage_bytes, begin, end);
    }
  }

  bool has_squares_;
  uint8_t* pool_;
  Config::Ring::Consumer ring_;
  ScaleRing::Reader scales_;
  uint32_t place_;  // of this thread's first row, among the scales
  OperandDescriptor<Major::kK> rows_, strips_;
};

}  // namespace raggedmm::sm90
