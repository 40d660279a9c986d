// The matrix instructions that work on a warp's registers: ldmatrix, stmatrix, mma and wgmma.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "machine/numbers.hpp"

namespace emulator {

void load_matrices(uint32_t* registers, uint32_t row, bool transposes);
void store_matrices(const uint32_t* registers, uint32_t row, bool transposes);

void mma(Number number, float* d, const uint32_t* a, const uint32_t* b);

struct Wgmma {
  Number number;
  std::span<float> d;
  uint64_t a, b;
  bool adds = true;
  bool is_a_mn_major = false, is_b_mn_major = false;
  const uint32_t* a_registers = nullptr;  // if not null, it replaces `a`
};

// Each warp of the warpgroup computes its own 16 rows.
void start_wgmma(Wgmma own);
void commit_wgmmas();
void wait_for_wgmmas_but(size_t latest);

}  // namespace emulator
