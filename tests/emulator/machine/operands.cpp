#include "machine/operands.hpp"

#include <array>
#include <cstring>

#include "machine/cluster.hpp"
#include "machine/tma.hpp"

namespace emulator {
namespace {

SharedMatrix with_swizzle(uint64_t descriptor, uint32_t swizzle_bytes) {
  require(
      bits_at(descriptor, 14, 2) == 0 && bits_at(descriptor, 30, 2) == 0 && bits_at(descriptor, 49, 12) == 0,
      "a matrix descriptor with reserved bits, a base offset or an absolute stride");
  const SharedMatrix matrix{bits_at(descriptor, 0, 14) << 4, bits_at(descriptor, 16, 14) << 4,
                            bits_at(descriptor, 32, 14) << 4, swizzle_bytes};
  require(swizzle_bytes == 0 || matrix.start % (8 * swizzle_bytes) < swizzle_bytes,
          "a swizzled matrix that starts inside its pattern, without a base offset");
  return matrix;
}

// The canonical layout is ((T, s, m), (8, k)) : ((1, T, LBO), (s T, SBO)), for a swizzle of s pieces.
uint32_t mn_major_address(const SharedMatrix& matrix, uint32_t byte, uint32_t k) {
  const uint32_t line = matrix.swizzle_bytes;
  require(line != 0, "an MN-major matrix without a swizzle is not modelled");
  return swizzle(matrix.start + byte % line + byte / line * matrix.leading_offset + k % 8 * line +
                     k / 8 * matrix.stride_offset,
                 line);
}

}  // namespace

void add_product(const Panel& a, int row, const Panel& b, float* __restrict sums) {
  for (int k = 0; k < a.depth; ++k) {
    const float factor = a.line(k)[row];
    const float* __restrict line = b.line(k);
    for (int column = 0; column < b.extent; ++column) sums[column] += factor * line[column];
  }
}

SharedMatrix SharedMatrix::of_wgmma(uint64_t descriptor) {
  require(bits_at(descriptor, 46, 3) == 0 && bits_at(descriptor, 61, 1) == 0,
          "a wgmma descriptor with reserved bits");
  return with_swizzle(descriptor, std::array{0, 128, 64, 32}[bits_at(descriptor, 62, 2)]);
}

SharedMatrix SharedMatrix::of_tcgen05(uint64_t descriptor) {
  require(bits_at(descriptor, 46, 3) == 1, "a tcgen05 descriptor without the constant 1 at bit 46");
  const uint32_t mode = bits_at(descriptor, 61, 3);
  require(mode % 2 == 0, "a tcgen05 descriptor whose swizzle is invalid, or not modelled");
  return with_swizzle(descriptor, std::array{0, 128, 64, 32}[mode / 2]);
}

// The canonical layout is ((8, m), (T, 2k)) : ((T, SBO), (1, LBO)), or with a swizzle ((s T, SBO), (1, T)).
uint32_t SharedMatrix::address_of(uint32_t row, uint32_t byte) const {
  const uint32_t eight_rows = start + row / 8 * stride_offset;
  if (swizzle_bytes == 0) return eight_rows + row % 8 * 16 + byte % 16 + byte / 16 * leading_offset;
  return swizzle(eight_rows + row % 8 * swizzle_bytes + byte, swizzle_bytes);
}

void SharedMatrix::read(int rank, Number number, bool is_mn_major, int first, int count, Panel& panel,
                        int to) const {
  const int bits = bits_in(number);
  const int in_piece = 128 / bits;
  const std::span values = values_of(number);
  const auto read_piece = [&](uint32_t address, float* destination, int step) {
    std::array<uint64_t, 2> halves{};
    std::memcpy(halves.data(), shared_bytes(in_block(address, rank), sizeof halves), sizeof halves);
    for (int bit = 0; bit < 128; bit += bits, destination += step)
      *destination = values[bits_at(halves[bit / 64], bit % 64, bits)];
  };
  for (int k = 0; k < panel.depth; k += is_mn_major ? 1 : in_piece) {
    for (int i = 0; i < count; i += is_mn_major ? in_piece : 1) {
      read_piece(is_mn_major ? mn_major_address(*this, (first + i) * bits / 8, k)
                             : address_of(first + i, k * bits / 8),
                 &panel.at(to + i, k), is_mn_major ? 1 : panel.extent);
    }
  }
}

}  // namespace emulator
