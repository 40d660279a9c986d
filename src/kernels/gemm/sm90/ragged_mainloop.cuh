// The mainloop for an FP8 weight gradient. It has TallMainloop's tiles, but the groups split the reduction,
// and each column may have a scale of its own.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/packed.cuh"
#include "kernels/gemm/sm90/tall_mainloop.cuh"

namespace raggedmm::sm90 {

template <class Config>
class RaggedMainloop {
 public:
  RAGGEDMM_DEVICE RaggedMainloop(const Params& params, Config::Shared& shared, int warpgroup)
      : has_squares_(has_square_blocks(params.scales.right.format)),
        pool_(shared.pool),
        ring_(shared.ring),
        scales_(shared.scales),
        place_(ScaleRing::place_of_row(Config::kFirstRowScale + warpgroup * kMmaRows + column_of_sum(0))),
        rows_(isa::shared_address(shared.pool) + Config::kLeftOffset + warpgroup * kMmaRows * kSwizzleBytes),
        strips_(isa::shared_address(shared.pool)) {}

  RAGGEDMM_DEVICE void multiply(const Tile& tile, TallSums& sums) {
    has_squares_ ? multiply<true>(tile, sums) : multiply<false>(tile, sums);
  }

  RAGGEDMM_DEVICE void skip(const Tile& tile) {
    skip_fp8_tile<Config>(tile, ring_, scales_, [](bool /*is_last*/) {});
  }

 private:
  using ScaleRing = Config::ScaleRing;
  static constexpr int kLines = ScaleRing::kChunkLines;
  struct alignas(16) Four {
    float of_column[4];
  };

  // Unrolled over a chunk of scales, the loop spends few issue slots on their ring.
  template <bool kHasSquares>
  RAGGEDMM_DEVICE void multiply(const Tile& tile, TallSums& sums) {
    const uint32_t stage_bytes = isa::warp_uniform(Config::stage_bytes(tile.rows));
    TallSums product = {};
    bool is_full = false;
    // The group's own codes, counted from the block's start.
    int32_t begin = Config::leading_codes(tile);
#pragma unroll 1
    for (int32_t end = begin + tile.depth; end > 0; scales_.end_chunk()) {
      const float* chunk = nullptr;
#pragma unroll
      for (int line = 0; line < kLines; ++line, end -= kFp8Block, begin = 0) {
        if (line > 0 && end <= 0) break;
        const uint32_t stage = ring_.wait(stage_bytes, is_full);
        if (begin > 0 || end < kFp8Block) [[unlikely]]
          clear_other_groups(stage, stage_bytes, begin, end);
        start_fp8_block(product, rows_, strips_, stage);
        if (line == 0) chunk = reinterpret_cast<const float*>(scales_.wait_for_chunk());
        is_full = add_block<kHasSquares>(product, chunk + ScaleRing::place_of_line(line), sums);
      }
    }
  }

  // Returns whether the next stage is known to be full.
  template <bool kHasSquares>
  RAGGEDMM_DEVICE bool add_block(TallSums& product, const float* line, TallSums& sums) {
    const float of_row[2] = {line[place_], line[place_ + ScaleRing::place_of_row(8)]};
    const auto four_at = [&](int i) {
      return reinterpret_cast<const Four*>(line)[4 * i + isa::lane_index() % 4];
    };
    Four next = kHasSquares ? Four{line[0], line[kStripColumns]} : four_at(0);
    const bool is_full = ring_.is_next_full();

    isa::wgmma_wait<0>();
    isa::pin(product);
    ring_.template release<0>();
    constexpr int kFours = kStrips * kSumsInStrip / 8;
#pragma unroll
    for (int four = 0; four < kFours; ++four) {
      const Four own = next;
      if (!kHasSquares && four + 1 < kFours) next = four_at(four + 1);
#pragma unroll
      for (int i = 8 * four; i < 8 * four + 8; ++i) {
        const float of_column = own.of_column[kHasSquares ? i / kSumsInStrip : i / 4 % 2 * 2 + i % 2];
        sums[i] = isa::multiply_add(product[i], of_row[i / 2 % 2] * of_column, sums[i]);
      }
    }
    return is_full;
  }

  // TMA cannot cut a line at a group's edge. Both operands are cleared, as either may hold NaN there. The
  // warpgroups that have rows share the work, and each count of them has a barrier of its own.
  RAGGEDMM_DEVICE void clear_other_groups(uint32_t stage, uint32_t stage_bytes, int32_t begin,
                                          int32_t end) const {
    using Piece = device::Packed<DType::kFloat32, 4>;
    constexpr uint32_t kPiecesInLine = kSwizzleBytes / sizeof(Piece);
    const auto thread = static_cast<uint32_t>(isa::thread_index());
    const uint32_t byte = thread % kPiecesInLine * sizeof(Piece);
    const auto bytes_below = [&](int32_t edge, int word) {
      const int32_t count = edge - static_cast<int32_t>(byte) - 4 * word;
      return count >= 4 ? ~0U : (1U << 8 * std::max(count, 0)) - 1;
    };
    const uint32_t warpgroups = (stage_bytes - Config::kLeftOffset) / Config::kLeftBoxBytes;
    const uint32_t threads = warpgroups * isa::kWarpgroupSize;
#pragma unroll 1
    for (uint32_t line = thread / kPiecesInLine; line < stage_bytes / kSwizzleBytes;
         line += threads / kPiecesInLine) {
      auto& piece = reinterpret_cast<Piece&>(pool_[stage + swizzled(line, byte)]);
      Piece kept = piece;
#pragma unroll
      for (int word = 0; word < 4; ++word)
        kept.words[word] &= bytes_below(end, word) & ~bytes_below(begin, word);
      piece = kept;
    }
    isa::fence_shared_for_async();
    isa::sync_team(static_cast<int>(warpgroups), static_cast<int>(threads));
  }

  bool has_squares_;
  uint8_t* pool_;
  Config::Ring::Consumer ring_;
  ScaleRing::Reader scales_;
  uint32_t place_;  // of this thread's first row, among the scales
  OperandDescriptor<Major::kK> rows_, strips_;
};

}  // namespace raggedmm::sm90
