// The epilogue of a fused product. The rounded sums go through the ring's memory, where gate and up meet,
// into the step that Hopper's kernels run.
#pragma once

#include <cstdint>

#include "kernels/gemm/pipeline/fused_step.cuh"
#include "kernels/gemm/portable/epilogue.cuh"

namespace raggedmm::portable {

// Each strip has a swizzled line for each row.
template <class Config>
RAGGEDMM_DEVICE uint8_t& staged_at(uint32_t row, uint32_t column) {
  return isa::shared_storage<typename Config::Shared>()
      .bytes[column / kLineValues * Config::kRows * kLineBytes +
             swizzled(row, column % kLineValues * sizeof(uint16_t))];
}

template <class Config, Formula kFormula>
RAGGEDMM_DEVICE void run_step(const Params& params, const Tile& tile) {
  using Step = pipeline::FusedStep<Config, kFormula>;
  constexpr int kLinesAtOnce = kThreads / pipeline::kOctetsInLine;
  const Step step(params);
  const int32_t own = isa::thread_index() / pipeline::kOctetsInLine;
  const int32_t rows = isa::warp_uniform(tile.rows);
  // Loads from global memory run a turn ahead.
  typename Step::Saved saved{};
  if constexpr (Config::kFusion == Fusion::kGradient) saved = step.load_saved(tile, own);
#pragma unroll 1
  for (int32_t first = 0; first < rows; first += kLinesAtOnce) {
    const int32_t line = first + own;
    typename Step::Octet sums[pipeline::kStrips];
#pragma unroll
    for (int strip = 0; strip < pipeline::kStrips; ++strip) {
      sums[strip] = reinterpret_cast<const Step::Octet&>(
          staged_at<Config>(line, strip * kLineValues + pipeline::octet_in_line() * kOctet));
    }
    if constexpr (Config::kFusion == Fusion::kActivation) {
      step.activate(tile, line, sums);
    } else {
      const auto next = step.load_saved(tile, line + kLinesAtOnce);
      step.differentiate(tile, line, sums, saved);
      saved = next;
    }
  }
}

// Every stage has landed and been read by now.
template <class Config>
RAGGEDMM_DEVICE void finish_fused(const Params& params, const Tile& tile, Sums<Config>& sums) {
  using Own = Sums<Config>;
  add_bias(params.problem, tile, sums);
  Own::for_each([&](int i, int j) {
    if (j % 2 == 0) {
      reinterpret_cast<uint32_t&>(staged_at<Config>(Own::row(i), Own::column(j))) =
          isa::round_pair<Config::kDType>(sums.at(i, j), sums.at(i, j + 1));
    }
  });
  isa::sync_block();
  with_formula(params.step.activation.formula,
               [&](auto formula) { run_step<Config, decltype(formula)::value>(params, tile); });
  isa::sync_block();
}

}  // namespace raggedmm::portable
