// The caller's structs, which lead with their size so that they can grow.
#pragma once

#include <cstddef>
#include <cstring>

#include "core/failure.hpp"

namespace raggedmm {

// Checks the leading size of a struct from the caller, and returns the struct.
template <class Struct>
Struct& require_sized(const char* name, Struct* pointer) {
  RAGGEDMM_REQUIRE(pointer != nullptr, "%s is NULL, expected a struct", name);
  RAGGEDMM_REQUIRE(pointer->struct_size == sizeof(Struct), "%s->struct_size is %zu, expected %zu", name,
                   pointer->struct_size, sizeof(Struct));
  return *pointer;
}

// The same for a struct that has grown, whose `first_size` ended before some field. What an older caller
// lacks is zero.
template <class Struct>
Struct read_grown(const char* name, const Struct* pointer, size_t first_size) {
  if (pointer == nullptr || pointer->struct_size != first_size) return require_sized(name, pointer);
  Struct whole{};
  std::memcpy(&whole, pointer, first_size);
  return whole;
}

}  // namespace raggedmm
