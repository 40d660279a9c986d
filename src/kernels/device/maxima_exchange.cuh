// Lets a warp and its twin in the other block of a pair agree on the largest magnitudes of their rows.
#pragma once

#include <cstdint>

#include "core/codes.hpp"
#include "kernels/device/cluster.cuh"
#include "kernels/device/pipeline_state.cuh"
#include "kernels/isa/math.cuh"

namespace raggedmm::device {

template <int kWarps>
class MaximaExchange {
  static constexpr int kQuads = isa::kWarpSize / 4;
  // A twin sends again only once it has this warp's answer, which comes after the last but one was read.
  static constexpr uint32_t kSlots = 2;

 public:
  struct Storage {
    alignas(16) int32_t messages[kWarps][kSlots][kQuads][4];
    isa::Barrier full[kWarps][kSlots];

    RAGGEDMM_DEVICE void init() {
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) isa::init(full[warp], kQuads);
    }
  };

  RAGGEDMM_DEVICE MaximaExchange(Storage& storage, int warp) : storage_(storage), warp_(warp) {}

  // By the whole of both warps. Each four lanes have the same values.
  RAGGEDMM_DEVICE void take_larger(float (&largest)[2]) {
    int32_t* message = storage_.messages[warp_][state_.slot()][isa::lane_index() / 4];
    isa::Barrier& full = storage_.full[warp_][state_.slot()];
    if (isa::lane_index() % 4 == 0) {
      const int twin = 1 - Cluster<2>::rank();
      const int32_t words[4] = {static_cast<int32_t>(bits_of(largest[0])),
                                static_cast<int32_t>(bits_of(largest[1]))};
      isa::arrive_expecting_in_block(full, sizeof words, twin);
      isa::send_to_block(message, words, full, twin);
    }
    isa::sync_warp();
    isa::wait(full, state_.parity());
#pragma unroll
    for (int i = 0; i < 2; ++i) largest[i] = isa::max_or_nan(largest[i], float_of(message[i]));
    ++state_.count;
  }

 private:
  Storage& storage_;
  int warp_;
  PipelineState<kSlots> state_;
};

}  // namespace raggedmm::device
