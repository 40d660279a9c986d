// For kernels that work on a grid of any size: dealing out their work, and picking one by dtype.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/dtype.hpp"
#include "kernels/isa/threads.cuh"

namespace raggedmm::device {

// Calls visit(row, item) for each item of each row, on one warp of the grid.
template <class Visitor>
RAGGEDMM_DEVICE void for_each_item(int32_t rows, int32_t items_in_row, const Visitor& visit) {
  const uint32_t warps = isa::block_size() / isa::kWarpSize;
  const uint32_t first = isa::block_index() * warps + isa::thread_index() / isa::kWarpSize;
  const uint32_t step = isa::block_count() * warps;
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

}  // namespace raggedmm::device
