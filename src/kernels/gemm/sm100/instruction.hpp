// The 32 bits that tell a tcgen05 MMA its types, its shape, and which byte of their cells its scales start
// at.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"
#include "core/format.hpp"

namespace raggedmm::sm100 {

// The parts are joined by a bitwise or. `dtype` counts only where there is no format.
constexpr uint32_t type_bits(Format format, DType dtype) {
  constexpr uint32_t kFloat32Sums = 1 << 4;
  constexpr uint32_t kTypeOne = 1 << 7 | 1 << 10;  // of A and of B: BF16 rather than FP16, or E2M1
  constexpr uint32_t kE8M0Scales = 1 << 23;
  if (format == Format::kNone) return kFloat32Sums | (dtype == DType::kBFloat16 ? kTypeOne : 0);
  return (has_nibbles(format) ? kTypeOne : 0) | (scale_dtype(format) == DType::kE8M0 ? kE8M0Scales : 0);
}

constexpr uint32_t major_bits(bool is_a_mn_major, bool is_b_mn_major) {
  return (is_a_mn_major ? 1 << 15 : 0) | (is_b_mn_major ? 1 << 16 : 0);
}

// Of the whole instruction, in a pair too.
constexpr uint32_t shape_bits(uint32_t m, uint32_t n) { return m / 16 << 24 | n / 8 << 17; }

constexpr uint32_t scale_id_bits(uint32_t byte) { return byte << 29 | byte << 4; }

// What CUTLASS's builder gives.
static_assert((type_bits(Format::kNone, DType::kBFloat16) | shape_bits(128, 128)) == 0x08200490);
static_assert((type_bits(Format::kNone, DType::kBFloat16) | shape_bits(256, 256)) == 0x10400490);
static_assert((type_bits(Format::kMxFp8, DType::kBFloat16) | shape_bits(256, 256)) == 0x10C00000);
static_assert((type_bits(Format::kMxFp4, DType::kBFloat16) | shape_bits(128, 128)) == 0x08A00480);
static_assert((type_bits(Format::kNvFp4, DType::kBFloat16) | shape_bits(256, 256)) == 0x10400480);

}  // namespace raggedmm::sm100
