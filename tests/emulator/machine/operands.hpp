// The operands of MMAs: their descriptors, decoded by the PTX manual's tables, and their products.
#pragma once

#include <cstdint>
#include <vector>

#include "machine/numbers.hpp"

namespace emulator {

constexpr uint32_t bits_at(uint64_t word, int first, int count) {
  return static_cast<uint32_t>(word >> first & ((uint64_t{1} << count) - 1));
}

// Values along M or N, for each k.
struct Panel {
  int extent, depth;
  std::vector<float> values;

  Panel(int extent, int depth) : extent(extent), depth(depth), values(static_cast<size_t>(extent) * depth) {}
  float& at(int index, int k) { return values[k * extent + index]; }
  [[nodiscard]] const float* line(int k) const { return &values[static_cast<size_t>(k) * extent]; }
};

// Adds row `row` of a * b to `sums`.
void add_product(const Panel& a, int row, const Panel& b, float* sums);

// An instruction takes 32 bytes of the reduction.
inline int depth_of(Number number) { return 32 * 8 / bits_in(number); }

struct SharedMatrix {
  uint32_t start, leading_offset, stride_offset;
  uint32_t swizzle_bytes;  // zero for none

  static SharedMatrix of_wgmma(uint64_t descriptor);
  static SharedMatrix of_tcgen05(uint64_t descriptor);

  // Of a K-major matrix, in block 0.
  [[nodiscard]] uint32_t address_of(uint32_t row, uint32_t byte) const;

  // Reads `count` rows from `first` on in one block, into the panel from `to` on.
  void read(int rank, Number number, bool is_mn_major, int first, int count, Panel& panel, int to = 0) const;
};

}  // namespace emulator
