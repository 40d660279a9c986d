// Sharing a loop among the CPU's threads.
#pragma once

#include <cstdint>

#include "backends/cpu/interruption.hpp"

namespace raggedmm::cpu {

// Calls visit(index) for each index, on several threads if each has enough elements to work through.
template <class Visitor>
void for_each_index(int32_t count, [[maybe_unused]] int64_t elements_each, const Visitor& visit) {
  [[maybe_unused]] constexpr double kMinThreadedElements = 1 << 15;
  Interruption interruption;
#pragma omp parallel for if (1.0 * count * static_cast<double>(elements_each) >= kMinThreadedElements)
  for (int32_t index = 0; index < count; ++index) {
    if (!interruption.is_requested()) visit(index);
  }
  interruption.throw_if_requested();
}

}  // namespace raggedmm::cpu
