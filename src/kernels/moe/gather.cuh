// Gathering, for the sort and for a kernel of its own.
#pragma once

#include "kernels/moe/pairs.cuh"

namespace raggedmm::moe {

// What a slot's row gets.
template <DType kDType>
RAGGEDMM_DEVICE Vector<kDType> scaled(const GatherStep& step, const Slot& slot,
                                      const Vector<kDType>& vector) {
  if (slot.row < 0) return {};
  if (step.scale.data == nullptr) return vector;
  return Vector<kDType>::of([&](int index) { return slot.scale * vector[index]; });
}

RAGGEDMM_DEVICE bool has_rows(const Routing& routing, int32_t token) {
  bool found = false;
  for (int32_t slot = isa::lane_index(); slot < routing.top_k; slot += isa::kWarpSize)
    found |= routing.has(routing.row_of(token * routing.top_k + slot));
  return isa::ballot(found) != 0;
}

// A warp loads a stretch of a token once, and stores it to each of the token's rows.
template <DType kDType>
RAGGEDMM_DEVICE void gather_stretch(const GatherStep& step, int32_t token, int32_t stretch) {
  using Own = Vector<kDType>;
  const Routing& routing = step.routing;
  const int32_t first =
      stretch * kStretchVectors * kWarpColumns<kDType> + isa::lane_index() * kVectorSize<kDType>;
  if (routing.expert_map != nullptr && !step.zeroes_skipped_rows && !has_rows(routing, token)) return;
  Own vectors[kStretchVectors];
#pragma unroll
  for (int i = 0; i < kStretchVectors; ++i) {
    vectors[i] = step.tokens.data != nullptr ? Own::load(step.tokens, token * step.tokens.row_stride,
                                                         first + i * kWarpColumns<kDType>, step.columns)
                                             : Own::of([](int /*index*/) { return 1.0F; });
  }
  for (int32_t first_slot = 0; first_slot < routing.top_k; first_slot += isa::kWarpSize) {
    const Slot own = slot_of<kDType>(routing, step.scale, token, first_slot + isa::lane_index());
    for (int lane = 0; lane < isa::kWarpSize && first_slot + lane < routing.top_k; ++lane) {
      const Slot slot = own.of_lane(lane);
      const int32_t row = slot.row < 0 && step.zeroes_skipped_rows ? ~slot.row : slot.row;
      if (!routing.has(row)) continue;
#pragma unroll
      for (int i = 0; i < kStretchVectors; ++i)
        scaled<kDType>(step, slot, vectors[i])
            .store(step.rows, row * step.rows.row_stride, first + i * kWarpColumns<kDType>, step.columns);
    }
  }
}

}  // namespace raggedmm::moe
