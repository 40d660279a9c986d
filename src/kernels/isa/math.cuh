// Arithmetic on FP32 values and on the halves of a word. The build never fuses a product with a sum by
// itself.
#pragma once

#include <cstdint>

#include "kernels/isa/threads.cuh"

namespace raggedmm::isa {

RAGGEDMM_DEVICE float multiply_add(float a, float b, float sum) { return __fmaf_rn(a, b, sum); }
// The result is clamped to [0, 1].
RAGGEDMM_DEVICE float multiply_add_within_unit(float a, float b, float sum) {
  return __saturatef(__fmaf_rn(a, b, sum));
}
RAGGEDMM_DEVICE float exp(float x) { return expf(x); }
RAGGEDMM_DEVICE float log1p(float x) { return log1pf(x); }
RAGGEDMM_DEVICE float sqrt(float x) { return sqrtf(x); }
RAGGEDMM_DEVICE float erf(float x) { return erff(x); }
RAGGEDMM_DEVICE float tanh(float x) { return tanhf(x); }

RAGGEDMM_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

RAGGEDMM_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

RAGGEDMM_DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

RAGGEDMM_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

RAGGEDMM_DEVICE uint32_t byte_of(uint32_t word, uint32_t index) {
  return __byte_perm(word, 0, 0x4440 + index);
}
// Two of a word's bytes, each in the low bits of a half.
RAGGEDMM_DEVICE uint32_t bytes_as_halves(uint32_t word, int pair) {
  return __byte_perm(word, 0, 0x4140 + 0x0202 * pair);
}

// Each of the selector's four nibbles picks one of the eight bytes.
RAGGEDMM_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

// The same, but a nibble whose top bit is set takes its byte's top bit, eight times.
RAGGEDMM_DEVICE uint32_t permute_bytes_or_signs(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

// The low word of the two, shifted as one.
RAGGEDMM_DEVICE uint32_t shift_pair_right(uint32_t low, uint32_t high, uint32_t bits) {
  return __funnelshift_r(low, high, bits);
}

// A half of each word, with that of `first` in the low half.
RAGGEDMM_DEVICE uint32_t low_halves(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, 0x5410);
}
RAGGEDMM_DEVICE uint32_t high_halves(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, 0x7632);
}

}  // namespace raggedmm::isa
