// How lines of an operand lie in shared memory, so that any eight of them reach every bank once.
#pragma once

#include <cstdint>

#include "kernels/isa/threads.cuh"

namespace raggedmm::device {

// TMA's swizzle: the 16-byte pieces of a line are permuted by the number of the 128 bytes that they lie in.
template <uint32_t kLineBytes = 128>
RAGGEDMM_DEVICE uint32_t swizzled(uint32_t line, uint32_t byte) {
  return line * kLineBytes + (byte ^ line / (128 / kLineBytes) % (kLineBytes / 16) * 16);
}

}  // namespace raggedmm::device
