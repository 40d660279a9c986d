// What the layer's kernels share: reading a pair's values, and dealing work to the grid.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core/steps.hpp"
#include "device/elements.cuh"
#include "device/packed.cuh"
#include "moe/kernels.hpp"

namespace raggedmm::moe {

template <DType kDType>
inline constexpr int kVectorSize = kVectorBytes / size_of(kDType);

template <DType kDType>
using Vector = device::Packed<kDType, kVectorSize<kDType>>;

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

// Calls visit(row, item) for each item of each row, on one warp of the grid.
template <class Visitor>
RAGGEDMM_DEVICE void for_each_item(int32_t rows, int32_t items_in_row, const Visitor& visit) {
  const uint32_t first = isa::block_index() * kWarps + isa::thread_index() / isa::kWarpSize;
  const uint32_t step = isa::block_count() * kWarps;
  const auto items = static_cast<uint32_t>(items_in_row);
  const auto end = static_cast<uint32_t>(rows);
  for (uint32_t row = first / items, item = first % items; row < end;) {
    visit(static_cast<int32_t>(row), static_cast<int32_t>(item));
    item += step % items;
    row += step / items + (item >= items ? 1 : 0);
    if (item >= items) item -= items;
  }
}

// The address of the kernel that pick(std::integral_constant<DType, dtype>) returns.
template <class Pick>
const void* kernel_for(DType dtype, const Pick& pick) {
  if (dtype == DType::kBFloat16)
    return reinterpret_cast<const void*>(pick(std::integral_constant<DType, DType::kBFloat16>{}));
  if (dtype == DType::kFloat16)
    return reinterpret_cast<const void*>(pick(std::integral_constant<DType, DType::kFloat16>{}));
  return reinterpret_cast<const void*>(pick(std::integral_constant<DType, DType::kFloat32>{}));
}

}  // namespace raggedmm::moe
