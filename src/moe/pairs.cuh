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
using Vector = device::Packed<kDType, kVectorBytes / size_of(kDType)>;

template <DType kDType>
inline constexpr int kVectorSize = kVectorBytes / size_of(kDType);

// One if there are none.
template <DType kDType>
RAGGEDMM_DEVICE float weight_of(const PairValues& weights, int32_t token, int32_t slot) {
  if (weights.data == nullptr) return 1;
  const device::Elements<kDType> elements(weights.data, weights.dtype);
  return elements.widen(elements.load_bits(token * weights.token_stride + slot * weights.slot_stride));
}

struct Span {
  int32_t begin, end;
};

// This block's share of the pairs.
RAGGEDMM_DEVICE Span own_chunk(int32_t pairs) {
  const uint32_t size = ceil_div<uint32_t>(pairs, isa::block_count());
  const auto clamped = [&](uint32_t chunks) {
    return static_cast<int32_t>(std::min<uint32_t>(chunks * size, pairs));
  };
  return {clamped(isa::block_index()), clamped(isa::block_index() + 1)};
}

// Calls visit(row, item) for each item of each row, on one run of kLanes threads of the grid.
template <int kLanes, class Visitor>
RAGGEDMM_DEVICE void for_each_item(int32_t rows, int32_t items_in_row, const Visitor& visit) {
  const uint32_t first = isa::block_index() * (kThreads / kLanes) + isa::thread_index() / kLanes;
  const uint32_t step = isa::block_count() * (kThreads / kLanes);
  const auto items = static_cast<uint32_t>(items_in_row);
  for (uint32_t row = first / items, item = first % items; row < static_cast<uint32_t>(rows);) {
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
