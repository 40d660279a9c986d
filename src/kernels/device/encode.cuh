// From values to codes, a word at a time.
#pragma once

#include <cstdint>

#include "core/codes.hpp"
#include "kernels/isa/math.cuh"
#include "kernels/isa/narrow_floats.cuh"

namespace raggedmm::device {

template <Format kFormat>
inline constexpr int kCodesInWord = has_nibbles(kFormat) ? 8 : 4;  // NOLINT(modernize-avoid-c-style-cast)

// As to_e2m1, without the sign, and with floating-point instructions only: those issue twice as fast. The
// code is linear in the magnitude from 0 to 2, to 4 and to 6, and the sum with 2^23 rounds it.
RAGGEDMM_DEVICE uint32_t e2m1_in_low_bits(float value) {
  const auto share = [&](float stretch) {
    return isa::multiply_add_within_unit(std::fabs(value), 0.5F, -stretch);
  };
  return bits_of(isa::multiply_add(share(1), 2, isa::multiply_add(share(0), 4, 0x1p23F)) + share(2));
}

// The codes of value(0), value(1) and so on.
template <Format kFormat, class Value>
RAGGEDMM_DEVICE uint32_t encode_word(const BlockScale<kFormat>& scale, const Value& value) {
  const auto divided = [&](int i) { return scale.divide(value(i)); };
  uint32_t word = 0;
  if constexpr (has_nibbles(kFormat)) {
    uint32_t signs = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      word = isa::shift_pair_right(word, e2m1_in_low_bits(divided(i)), 4);
      signs = isa::shift_pair_right(bits_of(divided(7 - i)), signs, 28);
    }
    word |= signs & 0x8888'8888;
  } else {
    word = isa::round_to_e4m3(divided(0), divided(1), divided(2), divided(3));
  }
  return scale.is_nan() ? kNanBlockByte<kFormat> * 0x0101'0101 : word;
}

// Writes the first `count` bytes of a struct of words, at any alignment.
template <class Codes>
RAGGEDMM_DEVICE void store_codes(uint8_t* to, const Codes& codes, int32_t count) {
  constexpr int kBytes = sizeof(Codes);
  if (count >= kBytes && reinterpret_cast<uintptr_t>(to) % kBytes == 0) {
    *reinterpret_cast<Codes*>(to) = codes;
    return;
  }
#pragma unroll
  for (int i = 0; i < kBytes; ++i) {
    if (i < count) to[i] = codes.words[i / 4] >> i % 4 * 8;
  }
}

}  // namespace raggedmm::device
