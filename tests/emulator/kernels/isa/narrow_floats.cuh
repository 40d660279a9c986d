// The emulator's kernels/isa/narrow_floats.cuh.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/dtype.hpp"
#include "machine/numbers.hpp"

namespace raggedmm::isa {

constexpr emulator::Number number_of(DType dtype) {
  return dtype == DType::kBFloat16 ? emulator::Number::kBf16 : emulator::Number::kFp16;
}

template <DType kDType>
uint32_t round_pair(float low, float high) {
  return emulator::round_to(number_of(kDType), low) | emulator::round_to(number_of(kDType), high) << 16;
}

template <DType kDType>
float widen(uint32_t bits) {
  if constexpr (kDType == DType::kFloat32) return std::bit_cast<float>(bits);
  return emulator::values_of(number_of(kDType))[bits & 0xFFFF];
}

inline uint32_t round_to_e4m3(float first, float second, float third, float fourth) {
  uint32_t codes = 0;
  for (const float value : {fourth, third, second, first})
    codes = codes << 8 | emulator::round_to(emulator::Number::kE4M3, value);
  return codes;
}

struct FloatPair {
  float low, high;
};

inline FloatPair e4m3_values(uint32_t word, int half) {
  const std::span values = emulator::values_of(emulator::Number::kE4M3);
  word >>= 16 * half;
  return {values[word & 0xFF], values[word >> 8 & 0xFF]};
}

inline uint32_t widen_e4m3_pair(uint32_t word, int half) {
  const auto [low, high] = e4m3_values(word, half);
  return round_pair<DType::kBFloat16>(low, high);
}

template <DType kDType>
uint32_t larger_of_pairs(uint32_t first, uint32_t second) {
  const auto larger = [&](uint32_t mask) { return std::max(first & mask, second & mask); };
  return larger(0x7FFF) | larger(0x7FFF'0000) | ((first ^ second) & 0x8000'8000);
}

template <DType kDType>
uint32_t multiply_add_pairs(uint32_t pair, uint32_t factors, uint32_t addends) {
  const auto result = [&](int shift) {
    const double product = double{widen<kDType>(pair >> shift)} * widen<kDType>(factors >> shift);
    return emulator::round_to(number_of(kDType), product + widen<kDType>(addends >> shift)) << shift;
  };
  return result(0) | result(16);
}

template <DType kDType = DType::kBFloat16>
uint32_t multiply_pairs(uint32_t pair, uint32_t factors) {
  return multiply_add_pairs<kDType>(pair, factors, 0x8000'8000);
}

inline uint32_t half_twice(uint32_t pair, int half) { return (pair >> 16 * half & 0xFFFF) * 0x1'0001; }

template <int kHalf>
uint32_t multiply_pair(uint32_t pair, uint32_t factors) {
  return multiply_pairs(pair, half_twice(factors, kHalf));
}

}  // namespace raggedmm::isa
