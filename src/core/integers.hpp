// INT4: a value is (code - zero point) * scale. Both back ends use this code, and so write the same bytes.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/codes.hpp"
#include "core/dtype.hpp"

namespace raggedmm {

inline constexpr uint32_t kMiddleCode = 8;  // the zero point of weights that have none
inline constexpr float kLastCode = 15;

RAGGEDMM_HOST_DEVICE float from_float16(uint32_t bits) {
  const uint32_t moved = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13;
  return (bits & 0x7C00) == 0x7C00 ? float_of(moved | 0x7F80'0000) : float_of(moved) * 0x1p112F;
}

RAGGEDMM_HOST_DEVICE float from_scale_bits(DType dtype, uint32_t bits) {
  if (dtype == DType::kFloat16) return from_float16(bits);
  return float_of(dtype == DType::kBFloat16 ? bits << 16 : bits);
}

// A block's values lie from -below to above. Either is NaN if one of them is.
struct Reach {
  float below = 0;
  float above = 0;

  // The least that clips no value, before it is rounded to its dtype.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE float scale(bool has_zero_point) const {
    if (!is_finite(below) || !is_finite(above)) return float_of(kFloatNaN);
    return has_zero_point ? below / kLastCode + above / kLastCode
                          : std::fmax(below / kMiddleCode, above / (kLastCode - kMiddleCode));
  }
};

// How a block's values become codes.
class IntegerScale {
 public:
  // `scale` is as it is stored.
  RAGGEDMM_HOST_DEVICE IntegerScale(float scale, const Reach& reach, bool has_zero_point) : scale_(scale) {
    if (has_zero_point && scale > 0) zero_point_ = std::fmin(std::rint(reach.below / scale), kLastCode);
  }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE uint32_t zero_point() const {
    return static_cast<uint32_t>(zero_point_);
  }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE uint32_t code_of(float value) const {
    if (!(scale_ > 0)) return zero_point();
    return static_cast<uint32_t>(
        std::fmin(std::fmax(std::rint(value / scale_) + zero_point_, 0.0F), kLastCode));
  }

 private:
  float scale_;
  float zero_point_ = kMiddleCode;
};

// A prepared word has the bytes of one of 4-bit floats. Their low nibbles lie in order in its low half, and
// their high ones in its high half.
RAGGEDMM_HOST_DEVICE uint32_t prepared_integers(uint32_t byte, int pair) {
  return (byte * 0x1001 & 0x000F'000F) << 4 * pair;
}

}  // namespace raggedmm
