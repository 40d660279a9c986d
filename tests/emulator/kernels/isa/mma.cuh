// The emulator's kernels/isa/mma.cuh.
#pragma once

#include <cstdint>

#include "kernels/isa/memory.cuh"
#include "kernels/isa/narrow_floats.cuh"

namespace raggedmm::isa {

template <DType kDType>
void mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t* b) {
  emulator::mma(number_of(kDType), d, a, b);
}

}  // namespace raggedmm::isa
