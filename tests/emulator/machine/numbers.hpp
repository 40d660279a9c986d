// The number formats, from their definitions. They share no code with the library's.
#pragma once

#include <cstdint>
#include <span>

namespace emulator {

enum class Number : uint8_t { kBf16, kFp16, kE4M3, kE2M1, kE8M0 };

int bits_in(Number number);

// The value of each code.
std::span<const float> values_of(Number number);

// To the nearest, ties to even. E4M3 saturates, and the 16-bit formats overflow to infinity.
uint32_t round_to(Number number, double value);

}  // namespace emulator
