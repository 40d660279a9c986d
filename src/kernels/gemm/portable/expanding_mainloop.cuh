// The mainloop for quantized operands. Codes cross the memory bus as they are stored, and become 16-bit in
// shared memory. INT4's scales go into those values, as do one-byte ones, which is exact; FP32 ones apply to
// each 128 elements' sum. For an input gradient a line of codes lies across the reduction, and FP32 scales go
// into the values too.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/gemm/portable/code_loader.cuh"
#include "kernels/gemm/portable/mainloop.cuh"
#include "kernels/isa/math.cuh"

namespace raggedmm::portable {

// Adds the product of the block at `k`, with whatever scales are not yet in it, and clears that.
template <class Config, bool kIsKMajor>
RAGGEDMM_DEVICE void add_scaled(const OperandScales& scales, const Tile& tile, int32_t k,
                                Sums<Config>& product, Sums<Config>& sums) {
  using Own = Sums<Config>;
  const auto scale_of = [&](const Scales& of, int32_t index) {
    return kIsKMajor && has_fp32_scales(of.format) ? of.of_block(tile.group, index, tile.first_k + k)
                                                   : of.of_group(tile.group);
  };
  float of_row[Own::kRows];
  float of_column[2 * Own::kPairs];
#pragma unroll
  for (int i = 0; i < Own::kRows; ++i)
    of_row[i] = scale_of(scales.left, tile.first_row + std::min(Own::row(i), tile.rows - 1));
#pragma unroll
  for (int j = 0; j < 2 * Own::kPairs; ++j)
    of_column[j] = scale_of(scales.right, std::min(tile.first_column + Own::column(j), tile.columns - 1));
  Own::for_each([&](int i, int j) {
    sums.at(i, j) = isa::multiply_add(product.at(i, j), of_row[i] * of_column[j], sums.at(i, j));
    product.at(i, j) = 0;
  });
}

// In a ragged reduction, `skipped` codes come before the tile's, of which the first `leading` belong to other
// groups too.
template <class Config, bool kIsLeftFp8, bool kHasNibbles, bool kIsKMajor = true>
RAGGEDMM_DEVICE void multiply_codes(const Params& params, const Tile& tile, Sums<Config>& sums,
                                    int32_t skipped = 0, int32_t leading = 0) {
  uint8_t* const ring = isa::shared_storage<typename Config::Shared>().bytes;
  uint8_t* const expanded = ring + Config::kRingBytes;
  const Source rows = Source::left(params.problem, tile, kIsLeftFp8 ? 1 : sizeof(uint16_t), true);
  PanelLoader<Config::kRows, true> plain_left(rows);
  const CodeLoader<Config::kDType, Config::kRows, false> left(rows, params.scales.left, tile.group,
                                                              tile.first_row, skipped);
  const Source columns = Source::codes(params.problem.right, tile, tile.first_column, kHasNibbles, kIsKMajor);
  const CodeLoader<Config::kDType, Config::kColumns, kHasNibbles, kIsKMajor> right(
      columns, params.scales.right, tile.group, tile.first_column, skipped);
  uint32_t written = 0;
  const auto load_stage = [&](int32_t k) {
    const isa::SharedAddress to = isa::shared_address(ring) + written;
    if (k < tile.depth) {
      kIsLeftFp8 ? left.load(to, k, tile.depth) : plain_left.load_next(to, tile.depth - k);
      right.load(to + Config::kRightOffset, k, tile.depth);
    }
    isa::commit_thread_copies();
    written = next_stage<Config>(written);
  };

  constexpr int kAhead = (Config::kStages - 1) * kLineValues;
  isa::sync_block();  // the last tile has been read
#pragma unroll 1
  for (int32_t k = 0; k < kAhead; k += kLineValues) load_stage(k);
  Sums<Config> product;
#pragma unroll 1
  for (int32_t k = 0, read = 0; k < tile.depth; k += kLineValues, read = next_stage<Config>(read)) {
    isa::wait_for_thread_copies_but<Config::kStages - 2>();
    isa::sync_block();
    load_stage(k + kAhead);
    if (leading > 0) {
      left.clear_first_codes(ring + read, leading - k);
      right.clear_first_codes(ring + read + Config::kRightOffset, leading - k);
    }
    if (kIsLeftFp8) left.template expand<false>(ring + read, expanded, k, tile.depth);
    right.template expand<kHasNibbles && !kIsLeftFp8>(ring + read + Config::kRightOffset,
                                                      expanded + Config::kRightOffset, k, tile.depth);
    isa::sync_block();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Operands<Config, true, kIsKMajor> operands;
      operands.load(isa::shared_address(kIsLeftFp8 ? expanded : ring + read),
                    isa::shared_address(expanded) + Config::kRightOffset, step);
      product.add_product(operands);
    }
    const int32_t end = k + kLineValues;
    if (end >= tile.depth ||
        (kIsKMajor && (kIsLeftFp8 || has_fp32_scales(params.scales.right.format)) && end % kFp8Block == 0))
      add_scaled<Config, kIsKMajor>(params.scales, tile, k, product, sums);
  }
}

}  // namespace raggedmm::portable
