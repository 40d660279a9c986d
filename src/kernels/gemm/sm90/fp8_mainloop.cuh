// The mainloop for FP8 operands and short tiles. As in the plain one, the rows are the MMA's N.
//
// Tensor cores keep only about 14 bits of an FP8 sum. So each block's product is summed on its own, and then
// scaled and added in FP32.
#pragma once

#include <cstdint>

#include "kernels/gemm/pipeline/epilogue.cuh"
#include "kernels/gemm/sm90/expanders.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"
#include "kernels/isa/math.cuh"

namespace raggedmm::sm90 {

// Starts one block's MMAs, which overwrite `product`.
template <int kCount>
RAGGEDMM_DEVICE void start_fp8_block(float (&product)[kCount], const OperandDescriptor<Major::kK>& a,
                                     const OperandDescriptor<Major::kK>& b, uint32_t stage) {
  isa::pin(product);
  isa::wgmma_fence();
  isa::wgmma_e4m3<false>(product, a.at(stage, 0), b.at(stage, 0));
#pragma unroll
  for (int step = 1; step < kMmasPerBlock; ++step)
    isa::wgmma_e4m3<true>(product, a.at(stage, step), b.at(stage, step));
  isa::wgmma_commit();
}

// The same, with A in registers.
template <int kCount>
RAGGEDMM_DEVICE void start_fp8_block(float (&product)[kCount], Fragments& a,
                                     const OperandDescriptor<Major::kK>& b, uint32_t stage) {
  isa::pin(product);
#pragma unroll
  for (auto& each : a.of_step) isa::pin(each);
  isa::wgmma_fence();
  isa::wgmma_e4m3<false>(product, a.of_step[0], b.at(stage, 0));
#pragma unroll
  for (int step = 1; step < kMmasPerBlock; ++step)
    isa::wgmma_e4m3<true>(product, a.of_step[step], b.at(stage, step));
  isa::wgmma_commit();
}

// The scale of a column, for weights that have no scale for each block. It applies to the whole sum.
template <class Config>
RAGGEDMM_DEVICE float scale_of_column(const Params& params, const Tile& tile, int strip, uint32_t column) {
  const Matrix own = scales_of_strip<Config>(params, strip).blocks.of(tile.group);
  const int32_t row = first_scale_row<Config>(params, strip, column);
  return static_cast<const float*>(own.data)[own.offset(tile.group, row, 0)];
}

// Keeps both rings turning for a warpgroup that has no part in a tile.
template <class Config, class Meanwhile>
RAGGEDMM_DEVICE void skip_fp8_tile(const Tile& tile, typename Config::Ring::Consumer& ring,
                                   typename Config::ScaleRing::Reader& scales, const Meanwhile& meanwhile) {
  skip_stages<Config>(tile, Config::stage_bytes(tile.rows), ring, [&](bool is_last) {
    scales.wait();
    scales.advance();
    meanwhile(is_last);
  });
  scales.end_tile();
}

template <class Config>
class Fp8Mainloop {
 public:
  RAGGEDMM_DEVICE Fp8Mainloop(const Params& params, Config::Shared& shared, Config::Ring::Consumer& ring,
                              int warpgroup)
      : params_(params),
        ring_(ring),
        scales_(shared.scales),
        warpgroup_(warpgroup),
        strip_(isa::shared_address(shared.pool) + warpgroup * Config::kStripBytes),
        rows_(isa::shared_address(shared.pool) + Config::kLeftOffset) {}

  template <int kCount, class Meanwhile>
  RAGGEDMM_DEVICE void multiply(const Tile& tile, float (&sums)[kCount], const Meanwhile& meanwhile) {
    int32_t blocks_left = Config::block_count(tile);
    if (blocks_left == 0) return;
    const bool has_squares = has_square_blocks(params_.scales.right.format);
    float of_column[2] = {};
    if (!has_squares) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t column =
            Config::strip_column(params_.problem, tile, warpgroup_) + column_of_sum(2 * i);
        of_column[i] =
            scale_of_column<Config>(params_, tile, warpgroup_, std::min<uint32_t>(column, tile.columns - 1));
      }
    }
    const uint32_t stage_bytes = Config::stage_bytes(tile.rows);
    float product[kCount] = {};
#pragma unroll 1
    do {
      const uint32_t stage = ring_.wait(stage_bytes);
      start_fp8_block(product, strip_, rows_, stage);
      meanwhile(--blocks_left == 0);

      struct alignas(16) Four {
        float of_row[4];
      } factors[kCount / 8];
      const auto* line = reinterpret_cast<const float*>(scales_.wait());
      const float of_square =
          has_squares ? line[Config::ScaleRing::place_of_row(Config::kMaxRows + warpgroup_)] : 1;
#pragma unroll
      for (int i = 0; i < kCount / 8; ++i) {
        factors[i] = reinterpret_cast<const Four*>(line)[4 * i + isa::lane_index() % 4];
#pragma unroll
        for (float& factor : factors[i].of_row) factor *= of_square;
      }
      scales_.advance();

      isa::wgmma_wait<0>();
      isa::pin(product);
      ring_.template release<0>();
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        sums[i] = isa::multiply_add(product[i], factors[i / 8].of_row[i / 4 % 2 * 2 + i % 2], sums[i]);
    } while (blocks_left > 0);
    scales_.end_tile();
    if (has_squares) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= of_column[i / 2 % 2];
  }

  template <class Meanwhile>
  RAGGEDMM_DEVICE void skip(const Tile& tile, const Meanwhile& meanwhile) {
    skip_fp8_tile<Config>(tile, ring_, scales_, meanwhile);
  }

 private:
  const Params& params_;
  Config::Ring::Consumer& ring_;
  Config::ScaleRing::Reader scales_;
  int warpgroup_;
  OperandDescriptor<Major::kK> strip_, rows_;
};

}  // namespace raggedmm::sm90
