// A position in a circle of barriers: which one, and the parity of the phase that it is in.
#pragma once

#include <cstdint>

#include "kernels/isa/threads.cuh"

namespace raggedmm::device {

template <uint32_t kSlots>
struct PipelineState {
  static_assert((kSlots & (kSlots - 1)) == 0, "the count wraps at 2^32");
  uint32_t count = 0;

  [[nodiscard]] RAGGEDMM_DEVICE uint32_t slot() const { return count % kSlots; }
  [[nodiscard]] RAGGEDMM_DEVICE uint32_t parity() const { return count / kSlots % 2; }
};

}  // namespace raggedmm::device
