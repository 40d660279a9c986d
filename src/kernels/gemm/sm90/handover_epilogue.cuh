// The epilogue of a fused product. A warp that multiplies has time for little else, so it only hands its
// rounded strip, a chunk at a time, to the epilogue warps.
#pragma once

#include <cstdint>

#include "kernels/device/pipeline_state.cuh"
#include "kernels/gemm/pipeline/epilogue.cuh"
#include "kernels/gemm/pipeline/pending_strip.cuh"
#include "kernels/gemm/sm90/config.cuh"

namespace raggedmm::sm90 {

template <class Config>
class HandoverEpilogue {
 public:
  static constexpr int kRowStep = Config::k16BitRowStep;

  RAGGEDMM_DEVICE HandoverEpilogue(const Params& /*params*/, Config::Shared& shared, int warp)
      : shared_(shared), warpgroup_(warp / 4) {}

  template <int kCount>
  RAGGEDMM_DEVICE void accept(const Tile& /*tile*/, const Strip& strip, const float (&sums)[kCount],
                              const Bias<Config>& bias) {
    pending_.hold(strip, sums, bias);
  }

  // A chunk has both strips, so one that lies past the edge takes its turns too.
  RAGGEDMM_DEVICE void accept_nothing(const Strip& strip) { pending_.hold_anything(strip); }

  // Hands over the next chunk if there is room, or waits to hand over all that are left.
  RAGGEDMM_DEVICE void advance(bool to_the_end) {
#pragma unroll 1
    while (pending_.rest().rows > 0) {
      isa::Barrier& empty = shared_.chunk_empty[state_.slot()];
      if (to_the_end) {
        isa::wait(empty, state_.parity() ^ 1);
      } else if (isa::ballot(isa::is_complete(empty, state_.parity() ^ 1)) != isa::kAllLanes) {
        return;
      }
      pending_.stage_chunk(isa::shared_address(shared_.staging[warpgroup_][state_.slot()]));
      pending_.drop_chunk();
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
  PendingStrip<Config> pending_;
};

}  // namespace raggedmm::sm90
