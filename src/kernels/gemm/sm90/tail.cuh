// A tile's tail: the stages that follow its own, whichever mainloop took those. A low-rank term's come first,
// and then those of an output that is added to.
#pragma once

#include <cstdint>

#include "kernels/gemm/pipeline/epilogue_fp32.cuh"
#include "kernels/gemm/pipeline/pending_strip.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"

namespace raggedmm::sm90 {

// kIsFp32 tells the epilogue that follows, and kMayAdd whether there can be old values at all.
template <class Config, bool kIsFp32, bool kMayAdd>
class Tail {
 public:
  RAGGEDMM_DEVICE Tail(const Params& params, Config::Shared& shared, Config::Ring::Consumer& ring,
                       int warpgroup)
      : params_(params), ring_(ring), pool_(shared.pool), warpgroup_(warpgroup) {}

  template <int kCount>
  RAGGEDMM_DEVICE void add_to(const Tile& tile, float (&sums)[kCount]) {
    if constexpr (Config::kTakesLowRank) add_low_rank(tile, sums);
    if constexpr (kMayAdd) add_old_output(sums);
  }

  // For a warpgroup that has no part in the tile.
  RAGGEDMM_DEVICE void skip(const Tile& tile) {
    skip(Config::rank_in(params_, tile), kBlockDepth, Config::low_rank_stage_bytes(tile.rows));
    if (kMayAdd && params_.loads_old_output) skip(tile.rows, kOldRows, kStrips * kOldStripBytes);
  }

 private:
  static constexpr int kOldRows = old_rows_in_stage(kIsFp32);
  static constexpr int kSumsInSquare = 8;  // a thread's, in 16 rows

  // Steps past the rank are all zeros, and are left out.
  template <int kCount>
  RAGGEDMM_DEVICE void add_low_rank(const Tile& tile, float (&sums)[kCount]) {
#pragma unroll 1
    for (int32_t rest = Config::rank_in(params_, tile); rest > 0;) {
      const OperandDescriptor<Config::kRight> strip(isa::shared_address(pool_) +
                                                    warpgroup_ * Config::kPlainStripBytes);
      const OperandDescriptor<Major::kK> rows(isa::shared_address(pool_) +
                                              kStrips * Config::kPlainStripBytes);
      const uint32_t stage = ring_.wait(Config::low_rank_stage_bytes(tile.rows));
      int step = 0;
      isa::pin(sums);
#pragma unroll 1
      do {
        isa::wgmma_fence();
        isa::wgmma<Config::kDType, Config::kRight == Major::kMN, false>(sums, strip.at(stage, step),
                                                                        rows.at(stage, step));
        isa::wgmma_commit();
        rest -= kMmaDepth;
      } while (++step < kMmasPerBlock && rest > 0);
      isa::wgmma_wait<0>();
      isa::pin(sums);
      ring_.template release<0>();
    }
  }

  // The tile's rows must reach into the last stage that its sums span.
  template <int kCount>
  RAGGEDMM_DEVICE void add_old_output(float (&sums)[kCount]) {
    constexpr int kSumsInStage = kOldRows / 2;
    if (!params_.loads_old_output) return;
#pragma unroll
    for (int first = 0; first < kCount; first += kSumsInStage) {
      const uint8_t* strip = pool_ + ring_.wait(kStrips * kOldStripBytes) + warpgroup_ * kOldStripBytes;
#pragma unroll
      for (int i = 0; i < kSumsInStage && first + i < kCount; i += kSumsInSquare) {
        kIsFp32 ? add_fp32_square(strip, i, &sums[first + i]) : add_16_bit_square(strip, i, &sums[first + i]);
      }
      isa::fence_shared_for_async();  // or the release could overtake the loads
      isa::sync_warp();
      ring_.template release<0>();
    }
  }

  static RAGGEDMM_DEVICE void add_16_bit_square(const uint8_t* strip, int first, float* sums) {
    uint32_t pairs[4];
    isa::load_matrices<true>(
        pairs, isa::shared_address(strip) + place_in_square<Config>() + 2 * first * kSwizzleBytes);
#pragma unroll
    for (int i = 0; i < kSumsInSquare; ++i) sums[i] += isa::widen<Config::kDType>(pairs[i / 2] >> i % 2 * 16);
  }

  static RAGGEDMM_DEVICE void add_fp32_square(const uint8_t* strip, int first, float* sums) {
    const auto* values = reinterpret_cast<const float*>(strip);
#pragma unroll
    for (int i = 0; i < kSumsInSquare; ++i)
      sums[i] += values[EpilogueFp32<Config>::template index_of_sum<kOldRows>(first + i)];
  }

  RAGGEDMM_DEVICE void skip(int32_t extent, int32_t in_stage, uint32_t stage_bytes) {
#pragma unroll 1
    for (; extent > 0; extent -= in_stage) {
      ring_.wait(stage_bytes);
      isa::sync_warp();
      ring_.template release<0>();
    }
  }

  const Params& params_;
  Config::Ring::Consumer& ring_;
  const uint8_t* pool_;
  int warpgroup_;
};

}  // namespace raggedmm::sm90
