// The emulator's kernels/isa/wgmma.cuh.
#pragma once

#include <cstdint>

#include "kernels/isa/memory.cuh"
#include "kernels/isa/narrow_floats.cuh"
#include "machine/warp_mma.hpp"

namespace raggedmm::isa {

inline void wgmma_fence() { emulator::converge("wgmma.fence"); }
inline void wgmma_commit() { emulator::commit_wgmmas(); }

template <int kPending>
void wgmma_wait() {
  emulator::wait_for_wgmmas_but(kPending);
}

template <DType kDType, bool kTransposeA, bool kTransposeB, int kCount>
void wgmma(float (&d)[kCount], uint64_t a, uint64_t b) {
  emulator::start_wgmma({number_of(kDType), d, a, b, true, kTransposeA, kTransposeB});
}

template <bool kAdds, int kCount>
void wgmma_e4m3(float (&d)[kCount], uint64_t a, uint64_t b) {
  emulator::start_wgmma({emulator::Number::kE4M3, d, a, b, kAdds});
}

template <DType kDType, bool kAdds, int kCount>
void wgmma_from_registers(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b) {
  emulator::start_wgmma({number_of(kDType), d, 0, b, kAdds, false, false, a});
}

template <bool kAdds, int kCount>
void wgmma_e4m3(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b) {
  emulator::start_wgmma({emulator::Number::kE4M3, d, 0, b, kAdds, false, false, a});
}

template <class Register, int kCount>
void pin(Register (& /*registers*/)[kCount]) {}

}  // namespace raggedmm::isa
