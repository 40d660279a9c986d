// The epilogue of a fused product. A warp that multiplies has time for little else, so one that has sums only
// hands its rounded strip, a chunk at a time, to the epilogue warps.
#pragma once

#include "kernels/device/pipeline_state.cuh"
#include "kernels/gemm/pipeline/rounding_epilogue.cuh"

namespace raggedmm::pipeline {

template <class Config>
class StripHandover {
 public:
  static constexpr bool kTakesEveryStrip = true;  // a chunk has both

  RAGGEDMM_DEVICE StripHandover(const Params& /*params*/, Config::Shared& shared, int warp)
      : shared_(shared), warpgroup_(warp / 4) {}

  // It waits for room only if it must go to the end.
  RAGGEDMM_DEVICE void take(PendingStrip<Config>& strip, bool to_the_end) {
#pragma unroll 1
    while (strip.rest().rows > 0) {
      isa::Barrier& empty = shared_.chunk_empty[state_.slot()];
      if (to_the_end) {
        isa::wait(empty, state_.parity() ^ 1);
      } else if (isa::ballot(isa::is_complete(empty, state_.parity() ^ 1)) != isa::kAllLanes) {
        return;
      }
      strip.stage_chunk(isa::shared_address(shared_.staging[warpgroup_][state_.slot()]));
      strip.drop_chunk();
      isa::sync_warp();
      isa::arrive(shared_.chunk_full[state_.slot()], isa::lane_index() == 0);
      ++state_.count;
      if (!to_the_end) return;
    }
  }

  RAGGEDMM_DEVICE void drain() const {}

 private:
  Config::Shared& shared_;
  int warpgroup_;
  device::PipelineState<Config::kStagingBuffers> state_;
};

template <class Config>
using HandoverEpilogue = RoundingEpilogue<Config, StripHandover<Config>>;

}  // namespace raggedmm::pipeline
