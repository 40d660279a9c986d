// From INT4 codes to pairs of 16-bit values, in registers. A code less its zero point is exact, so a value is
// rounded once: by the product with its scale.
//
// A nibble in the low byte of a BF16 is a multiple of 2^-133, subnormal or not. No scale could make up for
// all of that, so the values come out 2^24 too small. In FP16, a nibble joins the bits of 1024.
#pragma once

#include <cstdint>

#include "core/integers.hpp"
#include "kernels/device/expand.cuh"
#include "kernels/isa/math.cuh"
#include "kernels/isa/narrow_floats.cuh"

namespace raggedmm::device {

template <DType kDType>
struct Integers {
  static constexpr bool kIsBFloat16 = kDType == DType::kBFloat16;
  static constexpr int kMissingBits = kIsBFloat16 ? 24 : 0;

  // Two scales. One of another dtype is the sum of two parts.
  struct Scales {
    uint32_t first, rest;
  };

  static RAGGEDMM_DEVICE Scales scales_of(DType dtype, uint32_t low, uint32_t high) {
    if (dtype == kDType) return {isa::low_halves(low, high), 0};
    constexpr DType kOther = kIsBFloat16 ? DType::kFloat16 : DType::kBFloat16;
    const auto value_of = [&](uint32_t bits) {
      return dtype == DType::kFloat32 ? float_of(bits) : isa::widen<kOther>(bits);
    };
    const uint32_t first = isa::round_pair<kDType>(value_of(low), value_of(high));
    return {first, isa::round_pair<kDType>(value_of(low) - isa::widen<kDType>(first),
                                           value_of(high) - isa::widen<kDType>(first >> 16))};
  }

  // What centred() takes for two zero points.
  static RAGGEDMM_DEVICE uint32_t offsets_of(uint32_t low, uint32_t high) {
    const uint32_t both = isa::low_halves(low, high);
    return kIsBFloat16 ? isa::multiply_pairs(both, kSigns | unit_of(0)) : both | kSigns | k1024;
  }
  static RAGGEDMM_DEVICE uint32_t offsets_for(int nibble, uint32_t offsets) {
    if (kIsBFloat16 || nibble == 0) return offsets;
    return isa::multiply_add_pairs<kDType>(offsets, unit_of(0), k960);
  }

  // Nibble 0 or 1 of either half.
  static RAGGEDMM_DEVICE uint32_t codes_at(int nibble, uint32_t word) {
    return (word & 0x000F'000F << 4 * nibble) | (kIsBFloat16 ? 0 : k1024);
  }
  // What makes whole numbers of those.
  static RAGGEDMM_DEVICE constexpr uint32_t unit_of(int nibble) {
    return kIsBFloat16 ? pair_of_powers(133 - kMissingBits - 4 * nibble) : (15 - 4 * nibble) * 0x0400'0400;
  }
  // The codes less their zero points.
  static RAGGEDMM_DEVICE uint32_t centred(int nibble, uint32_t word, uint32_t offsets) {
    return isa::multiply_add_pairs<kDType>(codes_at(nibble, word), unit_of(nibble), offsets);
  }

  static RAGGEDMM_DEVICE uint32_t scaled(uint32_t pair, uint32_t scales) {
    return isa::multiply_pairs<kDType>(pair, scales);
  }
  static RAGGEDMM_DEVICE uint32_t scaled(uint32_t pair, uint32_t first, uint32_t rest) {
    return isa::multiply_add_pairs<kDType>(pair, first, scaled(pair, rest));
  }

 private:
  static constexpr uint32_t k1024 = 0x6400'6400;
  static constexpr uint32_t k960 = 0x6380'6380;  // 1024 less its sixteenth
};

// The prepared word that lane t of a quad would have of a stored run.
RAGGEDMM_DEVICE uint32_t prepared_word_of(const uint32_t (&run)[4], uint32_t t) {
  const uint32_t own = 0x40 + 0x11 * t;
  const uint32_t bytes =
      isa::low_halves(isa::permute_bytes(run[0], run[2], own), isa::permute_bytes(run[1], run[3], own));
  return bytes ^ ((bytes ^ bytes >> 12) & 0xF0F0) * 0x1001;  // swaps the low half's high nibbles away
}

}  // namespace raggedmm::device
