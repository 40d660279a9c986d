// The epilogue warps: warps that take a fused product's chunks from shared memory, and run its step on them.
#pragma once

#include <cstdint>

#include "kernels/device/pipeline_state.cuh"
#include "kernels/gemm/pipeline/fused_step.cuh"
#include "kernels/gemm/pipeline/layout.cuh"

namespace raggedmm::pipeline {

// The first of the kWarps has an index that is a multiple of their number.
template <class Config, class Step, int kWarps>
class EpilogueWarp {
 public:
  RAGGEDMM_DEVICE EpilogueWarp(const Params& params, Config::Shared& shared)
      : step_(params), shared_(shared) {}

  RAGGEDMM_DEVICE void finish(const Tile& tile) {
    if constexpr (Config::kFusion == Fusion::kActivation) {
#pragma unroll 1
      for (int32_t line = first_line(); line - first_line() < tile.rows; line += kChunkRows) {
        const Chunk chunk = take_chunk();
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass)
          step_.activate(tile, line + pass * kPassRows, chunk.of_pass[pass]);
      }
    } else {
      static_assert(kPasses == 1);
      // Loads from global memory run a chunk ahead.
      auto saved = step_.load_saved(tile, first_line());
#pragma unroll 1
      for (int32_t line = first_line(); line - first_line() < tile.rows; line += kChunkRows) {
        const auto next = step_.load_saved(tile, line + kChunkRows);
        step_.differentiate(tile, line, take_chunk().of_pass[0], saved);
        saved = next;
      }
    }
  }

 private:
  using Octet = Step::Octet;
  static constexpr int kChunkRows = Config::k16BitStagedRows;
  static constexpr int kThreads = kWarps * isa::kWarpSize;
  static constexpr int kPassRows = kThreads / kOctetsInLine;
  static constexpr int kPasses = kChunkRows / kPassRows;

  struct Chunk {
    Octet of_pass[kPasses][kStrips];
  };

  static RAGGEDMM_DEVICE int32_t first_line() {
    return static_cast<uint32_t>(isa::thread_index()) % kThreads / kOctetsInLine;
  }

  RAGGEDMM_DEVICE Chunk take_chunk() {
    Chunk chunk;
    isa::wait(shared_.chunk_full[state_.slot()], state_.parity());
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t byte = swizzled(first_line() + pass * kPassRows, octet_in_line() * sizeof(Octet));
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        chunk.of_pass[pass][strip] =
            reinterpret_cast<const Octet&>(shared_.staging[strip][state_.slot()][byte]);
    }
    isa::sync_warp();
    isa::arrive(shared_.chunk_empty[state_.slot()], isa::lane_index() == 0);
    ++state_.count;
    return chunk;
  }

  Step step_;
  Config::Shared& shared_;
  device::PipelineState<Config::kStagingBuffers> state_;
};

template <class Config, int kWarps, template <class, Formula> class Step = FusedStep>
RAGGEDMM_DEVICE void run_epilogues(const Params& params, typename Config::Shared& shared) {
  with_formula(params.step.activation.formula, [&](auto formula) {
    typename Config::Queue queue(shared.queue);
    EpilogueWarp<Config, Step<Config, decltype(formula)::value>, kWarps> epilogue(params, shared);
    for (Tile tile = queue.pop_as_warp(); tile.rows > 0; tile = queue.pop_as_warp()) epilogue.finish(tile);
  });
}

}  // namespace raggedmm::pipeline
