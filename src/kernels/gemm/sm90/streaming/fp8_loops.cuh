// The mainloops of a streaming kernel for FP8 rows. They take wgmma, as mma.sync would give other bits than
// Hopper's other kernels do.
#pragma once

#include <cstdint>

#include "kernels/gemm/sm90/fp8_expander.cuh"
#include "kernels/gemm/sm90/fp8_mainloop.cuh"
#include "kernels/gemm/sm90/streaming/mainloops.cuh"

namespace raggedmm::streaming {

using RowsDescriptor = sm90::OperandDescriptor<pipeline::Major::kK>;

// As in fp8_mainloop.cuh, a block's product is summed on its own, and then scaled and added in FP32.
template <int kEights, class ScaleOfHalf>
RAGGEDMM_DEVICE void add_block(float (&sums)[kEights][4], Fragments& fragments, const RowsDescriptor& rows,
                               uint32_t offset, const uint8_t* scales_of_rows,
                               const ScaleOfHalf& scale_of_half) {
  struct alignas(8) TwoRows {
    float scales[2];
  };
  float product[4 * kEights] = {};
  sm90::start_fp8_block(product, fragments, rows, offset);
  isa::wgmma_wait<0>();
  isa::pin(product);
#pragma unroll
  for (int eight = 0; eight < kEights; ++eight) {
    const TwoRows own = reinterpret_cast<const TwoRows*>(scales_of_rows)[4 * eight + isa::lane_index() % 4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[eight][i] =
          isa::multiply_add(product[4 * eight + i], own.scales[i % 2] * scale_of_half(i / 2), sums[eight][i]);
  }
}

template <class Config, int kOwnStrips, int kEights>
class Fp8Loop {
 public:
  using Sums = streaming::Sums<kOwnStrips, kEights>;

  static RAGGEDMM_DEVICE void multiply(const Pass& pass, const uint8_t* pool, Config::Ring::Consumer& ring,
                                       Sums& sums) {
    const typename Config::Stage layout(pass.product, kOwnStrips, kEights * kRowStep);
    const RowsDescriptor rows(isa::shared_address(pool) + layout.left);
    const bool has_squares = has_square_blocks(pass.product.problem.right_format);
    const sm90::OwnLines lines = own_lines();
    uint32_t of_column[kOwnStrips][1][kHalves] = {};
#pragma unroll 1
    for (int32_t k = 0; k < pass.tile.depth; k += Config::kStageDepth) {
      const uint32_t offset = ring.wait(layout.bytes);
#pragma unroll
      for (int strip = 0; strip < kOwnStrips; ++strip) {
        StagedScales<false> scales;
        Fragments fragments;
        Unexpanded(pool + offset + ptrdiff_t{strip} * kStripBytes, scales, lines).expand(0, fragments);
        scales.begin_stage(pool + offset, layout.scales, strip);
        scales.next(of_column[strip]);
        add_block(sums[strip], fragments, rows, offset, pool + offset + layout.left_scales,
                  [&](int half) { return has_squares ? float_of(of_column[strip][0][half]) : 1; });
      }
      isa::sync_warp();
      ring.template release<0>();
    }
    if (has_squares) return;
#pragma unroll
    for (int i = 0; i < kOwnStrips * kEights * 4; ++i)
      sums[i / 4 / kEights][i / 4 % kEights][i % 4] *= float_of(of_column[i / 4 / kEights][0][i / 2 % 2]);
  }
};

// For MXFP4 weights.
template <class Config, int kOwnStrips, int kEights>
class NibbleFp8Loop {
 public:
  using Sums = streaming::Sums<kOwnStrips, kEights>;

  static RAGGEDMM_DEVICE void multiply(const Pass& pass, const uint8_t* pool, Config::Ring::Consumer& ring,
                                       Sums& sums) {
    const typename Config::Stage layout(pass.product, kOwnStrips, kEights * kRowStep);
    const RowsDescriptor rows(isa::shared_address(pool) + layout.left);
    const sm90::OwnLines lines = own_lines();
    OwnScales<Config, sm90::ScaleKind::kBytes> scales[] = {{pass, 0, lines}, {pass, kOwnStrips - 1, lines}};
    sm90::Fp8Expander expanders[kOwnStrips];
#pragma unroll 1
    for (int32_t k = 0; k < pass.tile.depth; k += Config::kStageDepth) {
      const uint32_t offset = ring.wait(layout.bytes);
#pragma unroll
      for (int i = 0; i < Config::kLeftPanels * kOwnStrips; ++i) {
        const int panel = i / kOwnStrips;
        const int strip = i % kOwnStrips;
        if (panel > 0 && k + panel * kFp8Block >= pass.tile.depth) break;
        auto& expander = expanders[strip];
        sm90::Fp8Codes codes;
        codes.load<Config>(pool + offset + ptrdiff_t{strip} * kStripBytes, lines, panel,
                           scales[strip].kind().is_prepared);
        if (panel == 0) scales[strip].begin_stage(pool + offset, layout.scales, strip);
        scales[strip].next(codes.scales);
        Fragments fragments;
        expander.expand(codes, fragments, [&](int own_half, float factor) {
          change(sums[strip], [&](int half, float sum) { return half == own_half ? sum * factor : sum; });
        });
        add_block(sums[strip], fragments, rows, offset + panel * layout.panel_bytes,
                  pool + offset + layout.left_scales + sizeof(float) * panel * kMaxRows,
                  [](int /*half*/) { return 1.0F; });
      }
      isa::sync_warp();
      ring.template release<0>();
    }
#pragma unroll
    for (int strip = 0; strip < kOwnStrips; ++strip)
      change(sums[strip], [&](int half, float sum) { return expanders[strip].finish(half, sum); });
  }

 private:
  template <class Changed>
  static RAGGEDMM_DEVICE void change(float (&sums)[kEights][4], const Changed& changed) {
#pragma unroll
    for (int i = 0; i < 4 * kEights; ++i) sums[i / 4][i % 4] = changed(i / 2 % 2, sums[i / 4][i % 4]);
  }
};

}  // namespace raggedmm::streaming
