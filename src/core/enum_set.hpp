// A set of an enum's values, in one word.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace raggedmm {

template <class Enum>
class EnumSet {
 public:
  constexpr EnumSet() = default;
  constexpr EnumSet(std::initializer_list<Enum> members) {
    for (const Enum member : members) add(member);
  }

  constexpr EnumSet& add(Enum member, bool condition = true) {
    bits_ |= static_cast<uint32_t>(condition) << static_cast<int>(member);
    return *this;
  }
  [[nodiscard]] constexpr bool has(Enum member) const { return (bits_ >> static_cast<int>(member) & 1) != 0; }
  [[nodiscard]] constexpr bool has_all(EnumSet others) const { return (others.bits_ & ~bits_) == 0; }

 private:
  uint32_t bits_ = 0;
};

}  // namespace raggedmm
