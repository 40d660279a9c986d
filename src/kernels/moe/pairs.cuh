// What the layer's kernels share: a block's chunk of the pairs, reading a pair's values, and recording its
// row.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/steps.hpp"
#include "kernels/device/elements.cuh"
#include "kernels/device/grid.cuh"
#include "kernels/device/packed.cuh"
#include "kernels/moe/kernels.hpp"

namespace raggedmm::moe {

template <DType kDType>
inline constexpr int kVectorSize = kVectorBytes / size_of(kDType);  // NOLINT(modernize-avoid-c-style-cast)

template <DType kDType>
inline constexpr int kWarpColumns =
    isa::kWarpSize * kVectorSize<kDType>;  // NOLINT(modernize-avoid-c-style-cast)

template <DType kDType>
using Vector = device::Packed<kDType, kVectorSize<kDType>>;

struct Span {
  int32_t begin, end;
};

// This block's share of the pairs: those of whole tokens.
RAGGEDMM_DEVICE Span own_chunk(int32_t tokens, int32_t top_k) {
  const auto size = ceil_div<uint32_t>(tokens, isa::block_count());
  const auto pairs_in = [&](uint32_t chunks) {
    return static_cast<int32_t>(std::min<uint32_t>(chunks * size, tokens)) * top_k;
  };
  return {pairs_in(isa::block_index()), pairs_in(isa::block_index() + 1)};
}

// One if there are none.
template <DType kDType>
RAGGEDMM_DEVICE float weight_of(const PairValues& weights, int32_t token, int32_t slot) {
  if (weights.data == nullptr) return 1;
  const device::Elements<kDType> elements(weights.data, weights.dtype);
  return elements.widen(elements.load_bits(token * weights.token_stride + slot * weights.slot_stride));
}

// One of a token's slots. A warp loads them a lane each, and then goes through them together.
struct Slot {
  int32_t row;
  float scale;

  [[nodiscard]] RAGGEDMM_DEVICE Slot of_lane(int lane) const {
    return {isa::shuffle(row, lane), isa::shuffle(scale, lane)};
  }
};

// One past the last has no row.
template <DType kDType>
RAGGEDMM_DEVICE Slot slot_of(const Routing& routing, const PairValues& scale, int32_t token, int32_t slot) {
  if (slot >= routing.top_k) return {INT32_MAX, 0};
  return {routing.row_of(token * routing.top_k + slot), weight_of<kDType>(scale, token, slot)};
}

RAGGEDMM_DEVICE void record(const Routing& routing, int32_t pair, int32_t row, int32_t expert,
                            bool is_skipped, float weight) {
  routing.row_of_pair[pair] = is_skipped ? ~row : row;
  if (!routing.has(row)) return;
  if (routing.token_of_row != nullptr) routing.token_of_row[row] = pair / routing.top_k;
  if (routing.expert_of_row != nullptr) routing.expert_of_row[row] = is_skipped ? 0 : expert;
  if (routing.weight_of_row != nullptr) routing.weight_of_row[row] = weight;
}

}  // namespace raggedmm::moe
