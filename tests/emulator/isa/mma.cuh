// The emulator's isa/mma.cuh.
#pragma once

#include <cstdint>

#include "isa/memory.cuh"
#include "isa/narrow_floats.cuh"

namespace raggedmm::isa {

template <DType kDType>
void mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t* b) {
  emulator::mma(number_of(kDType), d, a, b);
}

}  // namespace raggedmm::isa
