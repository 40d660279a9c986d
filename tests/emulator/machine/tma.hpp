// Tensor maps, and the copies through them.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "machine/groups.hpp"

namespace emulator {

// The hardware's own layout is not documented, so any will do.
struct Map {
  static constexpr uint32_t kMagic = 0x7E4502;

  const void* base = nullptr;
  uint64_t reserved = 0;  // where the library clears a bit
  std::array<uint64_t, 5> extents{};
  std::array<uint64_t, 4> strides{};
  std::array<uint16_t, 5> box{};
  uint16_t rank = 0, element_bytes = 0, swizzle_bytes = 0;
  bool is_float32 = false;
  uint32_t magic = kMagic;
};
static_assert(sizeof(Map) <= 128);

// Where an address lies once swizzled. The pattern follows the address itself, not the start of a box.
inline uint32_t swizzle(uint32_t address, uint32_t swizzle_bytes) {
  return swizzle_bytes == 0 ? address : address ^ (address >> 7) % (swizzle_bytes / 16) * 16;
}

// `blocks` has a bit for each block that gets the box, and counts it on its own `barrier`.
void load_box(uint32_t to, const void* map, std::span<const int32_t> at, uint32_t barrier, uint32_t blocks);
void store_box(const void* map, std::span<const int32_t> at, uint32_t from, bool adds);

// The running thread's bulk groups.
Groups& bulk_copies();

// A map cannot be changed while a copy uses it, and cannot be used again until released and acquired.
Map& map_to_change(const void* map);
void release_maps();
void acquire_map(const void* map);

}  // namespace emulator
