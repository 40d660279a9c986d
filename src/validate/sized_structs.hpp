// The caller's structs, which lead with their size so that they can grow.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include "core/failure.hpp"
#include "raggedmm/raggedmm.h"

namespace raggedmm {

template <size_t... kSizes>
struct SizeList {
  static constexpr std::array kAll = {kSizes...};
};

// Every size that a struct has had in a release. One that grows compiles once its new size is added.
template <class Struct>
struct Released;
// clang-format off
template <> struct Released<raggedmm_scales> : SizeList<32, 40, 48> {};
template <> struct Released<raggedmm_tuning> : SizeList<48> {};
template <> struct Released<raggedmm_grouped_mm_args> : SizeList<112, 128> {};
template <> struct Released<raggedmm_grouped_mm_list_args> : SizeList<80> {};
template <> struct Released<raggedmm_plan> : SizeList<32> {};
template <> struct Released<raggedmm_lora> : SizeList<32> {};
template <> struct Released<raggedmm_experts> : SizeList<80, 104, 128> {};
template <> struct Released<raggedmm_layer_args> : SizeList<136, 144, 152, 232, 240, 248> {};
template <> struct Released<raggedmm_layer_gradients> : SizeList<40, 56> {};
template <> struct Released<raggedmm_routing_args> : SizeList<80, 96> {};
template <> struct Released<raggedmm_route_args> : SizeList<136> {};
template <> struct Released<raggedmm_quantize_args> : SizeList<72, 80> {};
template <> struct Released<raggedmm_cast_args> : SizeList<80, 96> {};
template <> struct Released<raggedmm_columns_args> : SizeList<88> {};
template <> struct Released<raggedmm_transform_args> : SizeList<56> {};
// clang-format on

template <class Struct>
size_t checked_size(const char* name, const Struct* pointer) {
  constexpr auto& kSizes = Released<Struct>::kAll;
  static_assert(kSizes.back() == sizeof(Struct));
  RAGGEDMM_REQUIRE(pointer != nullptr, "%s is NULL, expected a struct", name);
  size_t size = 0;
  std::memcpy(&size, pointer, sizeof size);
  RAGGEDMM_REQUIRE(std::ranges::find(kSizes, size) != kSizes.end(), "%s->struct_size is %zu, expected %zu%s",
                   name, size, sizeof(Struct),
                   size > sizeof(Struct) ? ". The header may be newer than this library" : "");
  return size;
}

// What an older caller lacks is zero.
template <class Struct>
Struct read_struct(const char* name, const Struct* pointer) {
  const size_t size = checked_size(name, pointer);
  Struct whole{};
  std::memcpy(&whole, pointer, size);
  return whole;
}

// Writes only the fields that the caller has.
template <class Struct>
void write_struct(const char* name, Struct* pointer, Struct whole) {
  whole.struct_size = checked_size(name, pointer);
  std::memcpy(pointer, &whole, whole.struct_size);
}

}  // namespace raggedmm
