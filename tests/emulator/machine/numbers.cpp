#include "machine/numbers.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

namespace emulator {
namespace {

struct Fields {
  int exponent_bits, fraction_bits;
  uint32_t largest;  // the greatest finite code
  bool has_infinity;

  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] uint32_t sign() const { return 1U << (exponent_bits + fraction_bits); }
};

Fields fields_of(Number number) {
  constexpr std::array<Fields, 4> kFields = {
      {{8, 7, 0x7F7F, true}, {5, 10, 0x7BFF, true}, {4, 3, 0x7E, false}, {2, 1, 7, false}}};
  return kFields.at(static_cast<int>(number));
}

float value_of(Number number, uint32_t code) {
  if (number == Number::kE8M0) return code == 0xFF ? NAN : std::ldexp(1.0F, static_cast<int>(code) - 127);
  const Fields fields = fields_of(number);
  const uint32_t magnitude = code % fields.sign();
  const float sign = code >= fields.sign() ? -1 : 1;
  if (magnitude > fields.largest)
    return fields.has_infinity && magnitude == fields.largest + 1 ? sign * INFINITY : NAN;
  const auto exponent = static_cast<int>(magnitude >> fields.fraction_bits);
  const uint32_t one = 1U << fields.fraction_bits;
  return sign * std::ldexp(static_cast<float>(magnitude % one + (exponent > 0 ? one : 0)),
                           std::max(exponent, 1) - fields.bias() - fields.fraction_bits);
}

}  // namespace

int bits_in(Number number) { return std::array{16, 16, 8, 4, 8}.at(static_cast<int>(number)); }

std::span<const float> values_of(Number number) {
  static std::array<std::vector<float>, 5> tables;
  std::vector<float>& table = tables.at(static_cast<int>(number));
  if (table.empty()) {
    for (uint32_t code = 0; code < 1U << bits_in(number); ++code) table.push_back(value_of(number, code));
  }
  return table;
}

uint32_t round_to(Number number, double value) {
  const Fields fields = fields_of(number);
  if (std::isnan(value)) return fields.sign() - 1;
  const uint32_t sign = std::signbit(value) ? fields.sign() : 0;
  const uint32_t limit = fields.largest + (fields.has_infinity ? 1 : 0);
  if (value == 0 || std::isinf(value)) return sign | (value == 0 ? 0 : limit);
  const int exponent = std::max(std::ilogb(value), 1 - fields.bias());
  const auto steps =
      static_cast<uint32_t>(std::rint(std::scalbn(std::fabs(value), fields.fraction_bits - exponent)));
  return sign | std::min(((exponent + fields.bias() - 1) << fields.fraction_bits) + steps, limit);
}

}  // namespace emulator
