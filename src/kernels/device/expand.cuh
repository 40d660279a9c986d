// From codes to pairs of BF16, in registers. Hopper has no instruction for E2M1 or E8M0.
//
// A 4-bit code becomes BF16 by moving its sign to the top, and its three other bits to either side of the
// point. That is its value times 2^-126, subnormal or not, and the multiplication by its scale puts that
// right.
#pragma once

#include <cstdint>

#include "core/codes.hpp"

namespace raggedmm::device {

inline constexpr uint32_t kSigns = 0x8000'8000;
inline constexpr uint32_t kMagnitudes = 0x01C0'01C0;

constexpr uint32_t pair_of_powers(int exponent) {
  return static_cast<uint32_t>(127 + exponent) * 0x0080'0080;
}

// Each product makes two shifted copies of the byte, which do not overlap.
RAGGEDMM_HOST_DEVICE uint32_t expand_stored(uint32_t byte) {
  return (byte * (1 << 6 | 1 << 18) & kMagnitudes) | (byte * (1 << 12 | 1 << 24) & kSigns);
}

// The same nibble of either half.
RAGGEDMM_HOST_DEVICE uint32_t expand_nibbles_at(uint32_t halves, uint32_t nibble) {
  const uint32_t highest = halves << (12 - 4 * nibble);
  return (highest >> 6 & kMagnitudes) | (highest & kSigns);
}

// Three of a prepared word's pairs need only a shift. The fourth has the bits that those leave free.
RAGGEDMM_HOST_DEVICE uint32_t expand_prepared(uint32_t word, int pair) {
  if (pair < 3) return word << 3 * pair & (kSigns | kMagnitudes);
  // The product takes the sign to the top, and the sum carries the lowest bit one place up.
  return ((word >> 6 & 0x01B0'01B0) * (1 << 11 | 1) + 0x0020'0020) & (kSigns | kMagnitudes);
}

// Pair 2 * half + index, with no branch on `half`.
RAGGEDMM_HOST_DEVICE uint32_t expand_prepared_half(uint32_t word, uint32_t half, int index) {
  if (index == 0) return word << 6 * half & (kSigns | kMagnitudes);
  const uint32_t bits = word >> 6 * half & (half == 0 ? ~0U : 0x01B0'01B0);
  return (bits * (half == 0 ? 1 << 3 : 1 << 11 | 1) + half * 0x0020'0020) & (kSigns | kMagnitudes);
}

// An E8M0 scale as BF16.
RAGGEDMM_HOST_DEVICE uint32_t expand_e8m0(uint32_t code) { return bits_of(from_e8m0(code)) >> 16; }

}  // namespace raggedmm::device
