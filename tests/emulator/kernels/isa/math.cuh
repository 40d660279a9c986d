// The emulator's kernels/isa/math.cuh. Its approximations are closer than the hardware's.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/isa/threads.cuh"

namespace raggedmm::isa {

inline float multiply_add(float a, float b, float sum) { return std::fma(a, b, sum); }
inline float multiply_add_within_unit(float a, float b, float sum) {
  return std::fmin(std::fmax(std::fma(a, b, sum), 0.0F), 1.0F);
}
inline float exp(float x) { return std::exp(x); }
inline float log1p(float x) { return std::log1p(x); }
inline float sqrt(float x) { return std::sqrt(x); }
inline float erf(float x) { return std::erf(x); }
inline float tanh(float x) { return std::tanh(x); }
inline float exp2(float x) { return std::exp2(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float min_or_nan(float a, float b) { return std::isunordered(a, b) ? NAN : std::fmin(a, b); }
inline float max_or_nan(float a, float b) { return std::isunordered(a, b) ? NAN : std::fmax(a, b); }

inline uint32_t byte_of(uint32_t word, uint32_t index) { return word >> 8 * index & 0xFF; }
inline uint32_t bytes_as_halves(uint32_t word, int pair) {
  return byte_of(word, 2 * pair) | byte_of(word, 2 * pair + 1) << 16;
}
inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t index = selector >> 4 * i & 7;
    word |= byte_of(index < 4 ? low : high, index % 4) << 8 * i;
  }
  return word;
}
inline uint32_t permute_bytes_or_signs(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word = permute_bytes(low, high, selector);
  for (int i = 0; i < 4; ++i) {
    const uint32_t byte = 0xFFU << 8 * i;
    if ((selector >> 4 * i & 8) != 0) word = byte_of(word, i) >= 0x80 ? word | byte : word & ~byte;
  }
  return word;
}
inline uint32_t shift_pair_right(uint32_t low, uint32_t high, uint32_t bits) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> bits % 32);
}
inline uint32_t low_halves(uint32_t first, uint32_t second) { return (first & 0xFFFF) | second << 16; }
inline uint32_t high_halves(uint32_t first, uint32_t second) { return low_halves(first >> 16, second >> 16); }

}  // namespace raggedmm::isa
