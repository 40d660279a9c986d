// Reading and writing elements of any floating-point dtype as FP32.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "core/dtype.hpp"
#include "core/quantized.hpp"

namespace raggedmm::cpu {

inline float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to the nearest value, and ties to the even one.
inline uint16_t to_bfloat16(float value) {
  constexpr uint16_t kNaN = 0x7FFF;
  if (std::isnan(value)) return kNaN;
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

inline float load(const void* data, DType dtype, int64_t offset) {
  if (dtype == DType::kBFloat16) return from_bfloat16(static_cast<const uint16_t*>(data)[offset]);
  if (dtype == DType::kFloat16) return static_cast<const _Float16*>(data)[offset];
  return static_cast<const float*>(data)[offset];
}

inline void store(void* data, DType dtype, int64_t offset, float value) {
  if (dtype == DType::kBFloat16) {
    static_cast<uint16_t*>(data)[offset] = to_bfloat16(value);
  } else if (dtype == DType::kFloat16) {
    static_cast<_Float16*>(data)[offset] = static_cast<_Float16>(value);
  } else {
    static_cast<float*>(data)[offset] = value;
  }
}

inline float rounded(float value, DType dtype) {
  if (dtype == DType::kBFloat16) return from_bfloat16(to_bfloat16(value));
  return dtype == DType::kFloat16 ? static_cast<_Float16>(value) : value;
}

inline float dequantized(const QuantizedMatrix& matrix, int32_t group, int32_t row, int32_t column) {
  return matrix.code_at(group, row, column) * matrix.scales.of_block(group, row, column) *
         matrix.scales.of_group(group);
}

}  // namespace raggedmm::cpu
