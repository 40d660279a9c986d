// Conversions of 8-bit and 16-bit floats, and arithmetic on pairs of the latter.
#pragma once

#include <cstdint>

#include "core/codes.hpp"
#include "core/dtype.hpp"
#include "kernels/isa/threads.cuh"

namespace raggedmm::isa {

// Two values rounded to a 16-bit type, `low` in the low half.
template <DType kDType>
RAGGEDMM_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair = 0;
  if constexpr (kDType == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The value of an element's bits.
template <DType kDType>
RAGGEDMM_DEVICE float widen(uint32_t bits) {
  if constexpr (kDType == DType::kFloat16) {
    float value = 0;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
    return value;
  } else {
    return __uint_as_float(kDType == DType::kBFloat16 ? bits << 16 : bits);
  }
}

// To the nearest, saturating. The first value is in the lowest byte.
RAGGEDMM_DEVICE uint32_t round_to_e4m3(float first, float second, float third, float fourth) {
  if constexpr (kArchitecture < 89)
    return to_e4m3(first) | to_e4m3(second) << 8 | to_e4m3(third) << 16 | to_e4m3(fourth) << 24;
  uint32_t codes = 0;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, "
      "%3;"
      "mov.b32 %0, {low, high};}"
      : "=r"(codes)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return codes;
}

struct FloatPair {
  float low, high;
};

// Of the two codes in one half of a word.
RAGGEDMM_DEVICE FloatPair e4m3_values(uint32_t word, int half) {
  if constexpr (kArchitecture < 89) return {from_e4m3(word >> 16 * half), from_e4m3(word >> (16 * half + 8))};
  uint16_t codes[2] = {};
  asm("mov.b32 {%0, %1}, %2;" : "=h"(codes[0]), "=h"(codes[1]) : "r"(word));
  FloatPair values{};
  asm("{.reg .b32 halves; .reg .f16 low, high; cvt.rn.f16x2.e4m3x2 halves, %2;"
      "mov.b32 {low, high}, halves; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(values.low), "=f"(values.high)
      : "h"(codes[half]));
  return values;
}

// The same as a pair of BF16. It is exact.
RAGGEDMM_DEVICE uint32_t widen_e4m3_pair(uint32_t word, int half) {
  const auto [low, high] = e4m3_values(word, half);
  return round_pair<DType::kBFloat16>(low, high);
}

// In each half, the greater magnitude or NaN, with any sign.
template <DType kDType>
RAGGEDMM_DEVICE uint32_t larger_of_pairs(uint32_t first, uint32_t second) {
  if constexpr (kArchitecture < 86) {
    return __vmaxu2(first & 0x7FFF'7FFF, second & 0x7FFF'7FFF);  // magnitudes, and NaN, sort as integers
  } else if constexpr (kDType == DType::kBFloat16) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  }
  return first;
}

// Half by half. Subnormal values are kept.
template <DType kDType = DType::kBFloat16>
RAGGEDMM_DEVICE uint32_t multiply_pairs(uint32_t pair, uint32_t factors) {
  if constexpr (kDType == DType::kBFloat16) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  } else {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  }
  return pair;
}

template <DType kDType>
RAGGEDMM_DEVICE uint32_t multiply_add_pairs(uint32_t pair, uint32_t factors, uint32_t addends) {
  if constexpr (kDType == DType::kBFloat16) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(addends));
  }
  return pair;
}

// As an operand of those two, it costs no instruction.
RAGGEDMM_DEVICE uint32_t half_twice(uint32_t pair, int half) {
  uint16_t halves[2] = {};
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

// In BF16, with one half of `factors` for both.
template <int kHalf>
RAGGEDMM_DEVICE uint32_t multiply_pair(uint32_t pair, uint32_t factors) {
  asm("{.reg .b16 half<2>; .reg .b32 both; mov.b32 {half0, half1}, %1; mov.b32 both, {half%2, half%2};"
      "mul.rn.bf16x2 %0, %0, both;}"
      : "+r"(pair)
      : "r"(factors), "n"(kHalf));
  return pair;
}

}  // namespace raggedmm::isa
