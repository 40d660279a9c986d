// The narrow number formats, and the rules that give a block its scale. Both back ends use this code, and so
// write the same bytes.
#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/format.hpp"
#include "core/host_device.hpp"

namespace raggedmm {

inline constexpr float kMaxE4M3 = 448;
inline constexpr float kMaxE2M1 = 6;
inline constexpr uint32_t kE4M3NaN = 0x7F;
inline constexpr uint32_t kE8M0NaN = 0xFF;
inline constexpr uint32_t kFloatNaN = 0x7FC00000;

RAGGEDMM_HOST_DEVICE float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }
RAGGEDMM_HOST_DEVICE uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
RAGGEDMM_HOST_DEVICE bool is_finite(float magnitude) { return magnitude <= FLT_MAX; }

// A code's bits go to the bottom of FP32's exponent, where its subnormals are FP32's too.
RAGGEDMM_HOST_DEVICE float from_e4m3(uint32_t code) {
  if ((code & kE4M3NaN) == kE4M3NaN) return float_of(kFloatNaN);
  return float_of((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120F;
}
RAGGEDMM_HOST_DEVICE float from_e2m1(uint32_t code) {
  return float_of((code & 8) << 28 | (code & 7) << 22) * 0x1p126F;
}
RAGGEDMM_HOST_DEVICE float from_e8m0(uint32_t code) {
  return float_of(code << 23 | (code == 0 || code == kE8M0NaN ? 1 << 22 : 0));
}

RAGGEDMM_HOST_DEVICE float from_byte_scale(Format format, uint32_t code) {
  return has_e4m3_scales(format) ? from_e4m3(code) : from_e8m0(code);
}

// The code of the nearest value, ties to even. The sum with a number whose last bit is worth one step of the
// format does the rounding, and its low bits are then the code.
template <int kMantissaBits, uint32_t kLeastExponent>
RAGGEDMM_HOST_DEVICE uint32_t magnitude_code(float value, float largest) {
  const float magnitude = std::fmin(std::fabs(value), largest);
  const uint32_t own = bits_of(magnitude) >> 23;
  const uint32_t exponent = own < kLeastExponent ? kLeastExponent : own;
  const uint32_t magic =
      ((exponent + 23 - kMantissaBits) << 23) + ((exponent - kLeastExponent) << kMantissaBits);
  return bits_of(magnitude + float_of(magic)) & 0x7F;
}
RAGGEDMM_HOST_DEVICE uint32_t to_e4m3(float value) {
  if (std::isnan(value)) return kE4M3NaN;
  return magnitude_code<3, 121>(value, kMaxE4M3) | (bits_of(value) >> 24 & 0x80);
}
RAGGEDMM_HOST_DEVICE uint32_t to_e2m1(float value) {
  return magnitude_code<1, 127>(value, kMaxE2M1) | (bits_of(value) >> 28 & 8);
}

// A tensor's scale, which for NVFP4 is the global one, and its reciprocal.
struct TensorScale {
  float scale = 1;
  float reciprocal = 1;
};

RAGGEDMM_HOST_DEVICE TensorScale given_scale(float scale) { return {scale, 1 / scale}; }
// Block scales would take its sign, and Blackwell reads them without one.
RAGGEDMM_HOST_DEVICE bool is_bad_global_scale(float scale) { return !(scale > 0) || !is_finite(scale); }

// Of a block's scale. By default it is the least that clips no value.
enum class Rounding : uint8_t {
  kDefault,
  kFloor,       // for MX formats: the OCP rule
  kPowerOfTwo,  // for FP32 scales of blocks or rows: up to the next one
};

constexpr Rounding fp8_rounding(bool to_powers_of_two) {
  return to_powers_of_two ? Rounding::kPowerOfTwo : Rounding::kDefault;
}

RAGGEDMM_HOST_DEVICE TensorScale fp8_scale_of(float largest, Rounding rounding = Rounding::kDefault) {
  const uint32_t cleared = rounding == Rounding::kPowerOfTwo ? 0x7FFFFF : 0;
  const float scale = float_of((bits_of(std::fmax(largest / kMaxE4M3, FLT_MIN)) + cleared) & ~cleared);
  return {scale, 1 / scale};
}

// `largest` is the greatest magnitude that is finite.
RAGGEDMM_HOST_DEVICE TensorScale tensor_scale_of(Format format, float largest) {
  if (has_one_scale(format)) return fp8_scale_of(largest);
  const float reciprocal = largest == 0 ? 1 : std::fmin(kMaxE4M3 * kMaxE2M1 / largest, FLT_MAX);
  return {1 / reciprocal, reciprocal};
}

// Every byte of codes in a block whose scale is NaN. MXFP8's is what other libraries write.
template <Format kFormat>
inline constexpr uint32_t kNanBlockByte =  // NOLINTNEXTLINE(modernize-avoid-c-style-cast): there is none
    scale_dtype(kFormat) == DType::kE8M0 && !has_nibbles(kFormat) ? kE4M3NaN : 0;

// How a block's values become codes.
template <Format kFormat>
class BlockScale {
 public:
  // `largest` is the block's greatest magnitude, or NaN if it holds one.
  RAGGEDMM_HOST_DEVICE BlockScale(float largest, Rounding rounding, TensorScale tensor = {})
      : is_nan_(!is_finite(largest) && !has_one_scale(kFormat)) {
    if constexpr (has_fp32_scales(kFormat)) {
      const TensorScale own = has_one_scale(kFormat) ? tensor : fp8_scale_of(largest, rounding);
      bits_ = is_nan_ ? kFloatNaN : bits_of(own.scale);
      multiplier_ = own.reciprocal;
    } else if constexpr (has_e4m3_scales(kFormat)) {
      bits_ = is_nan_ ? kE4M3NaN : to_e4m3(largest * (tensor.reciprocal * (1 / kMaxE2M1)));
      is_nan_ = bits_ == kE4M3NaN;
      multiplier_ = std::fmin(1 / (from_e4m3(bits_) * tensor.scale), FLT_MAX);
    } else {
      // Rounding up carries into the exponent if the significand is past that of the largest code.
      const uint32_t top = bits_of(has_nibbles(kFormat) ? kMaxE2M1 : kMaxE4M3);
      const uint32_t carry = rounding == Rounding::kFloor ? 0 : 0x7FFFFF - (top & 0x7FFFFF);
      const auto byte = static_cast<int32_t>(((bits_of(largest) + carry) >> 23) + 127 - (top >> 23));
      bits_ = is_nan_ ? kE8M0NaN : static_cast<uint32_t>(std::max(byte, 0));
      multiplier_ = float_of((254 - bits_) << 23);
    }
  }

  // As it is stored.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE uint32_t bits() const { return bits_; }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool is_nan() const { return is_nan_; }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE float divide(float value) const {
    const float quotient = value * multiplier_;
    if constexpr (!has_fp32_scales(kFormat)) return quotient;
    // One correction gives what a division would, at a fraction of its cost.
    return std::fma(-std::fma(quotient, float_of(bits_), -value), multiplier_, quotient);
  }

 private:
  bool is_nan_;
  uint32_t bits_ = 0;
  float multiplier_ = 0;
};

// Prepared 4-bit data has the same 32 codes in each run of 16 bytes, in another order. Word t of a run holds
// its bytes t, t + 4, t + 8 and t + 12, which are what one thread gives to two MMAs. The low nibbles are in
// the word's low half, with their bits where few instructions make BF16 of them: see
// kernels/device/expand.cuh.
inline constexpr int kPreparedRunBytes = 16;

RAGGEDMM_HOST_DEVICE int prepared_place(int pair, int bit_of_byte) {
  constexpr uint64_t kPlaces = 0xAEDB'9210'C543'F876;
  return static_cast<int>(kPlaces >> (16 * pair + bit_of_byte % 4 * 4) & 15) + bit_of_byte / 4 * 16;
}

RAGGEDMM_HOST_DEVICE uint32_t prepared_bits(uint32_t byte, int pair) {
  uint32_t word = 0;
  for (int bit = 0; bit < 8; ++bit) word |= (byte >> bit & 1) << prepared_place(pair, bit);
  return word;
}

RAGGEDMM_HOST_DEVICE uint32_t byte_of_prepared(uint32_t word, int pair) {
  uint32_t byte = 0;
  for (int bit = 0; bit < 8; ++bit) byte |= (word >> prepared_place(pair, bit) & 1) << bit;
  return byte;
}

}  // namespace raggedmm
