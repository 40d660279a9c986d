// The 128x4 swizzle of one-byte scales, which block-scaled MMAs read.
//
// A matrix is padded with zeros to whole atoms of 128 rows and 4 columns. The atoms follow in row-major
// order.
#pragma once

#include <cstdint>
#include <span>

#include "core/host_device.hpp"
#include "core/problem.hpp"
#include "core/tensor_fields.hpp"
#include "raggedmm/raggedmm.h"

namespace raggedmm {

inline constexpr int kAtomRows = 128;
inline constexpr int kAtomColumns = 4;
inline constexpr int kAtomBytes = kAtomRows * kAtomColumns;

struct ScaleMatrix {
  const uint8_t* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int32_t rows = 0;
  int32_t columns = 0;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t row_blocks() const { return ceil_div(rows, kAtomRows); }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t atoms_in_row() const { return ceil_div(columns, kAtomColumns); }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int64_t row_block_bytes() const {
    return int64_t{atoms_in_row()} * kAtomBytes;
  }

  // Rows `begin` to `end`, which may be none.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE ScaleMatrix slice(int32_t begin, int32_t end) const {
    return {data + begin * row_stride, row_stride, column_stride, end - begin, columns};
  }

  // Writes one line of each atom of a row block. `to` is that block's start, aligned to 4 bytes.
  RAGGEDMM_HOST_DEVICE void swizzle_line(int32_t row_block, int line, uint8_t* to) const {
    const int64_t row = int64_t{row_block} * kAtomRows + line;
    constexpr int kAtomWords = kAtomBytes / sizeof(uint32_t);
    const int in_atom = line % 32 * 16 + line / 32 * kAtomColumns;
    auto* words = reinterpret_cast<uint32_t*>(to + in_atom);
    for (int32_t first = 0; first < columns; first += kAtomColumns, words += kAtomWords) {
      uint32_t word = 0;
      for (int i = 0; i < kAtomColumns; ++i) {
        if (row < rows && first + i < columns)
          word |= uint32_t{data[row * row_stride + (first + i) * column_stride]} << 8 * i;
      }
      *words = word;
    }
  }
};

// Slabs a group stride apart; or, with offsets, groups of one matrix's rows. Group g then starts at row block
// start / 128 + g, which leaves room for its padding wherever it starts.
struct SwizzleStep {
  ScaleMatrix source;
  int32_t groups = 1;
  int64_t group_stride = 0;
  GroupSizes offsets;
  uint8_t* out = nullptr;
  uint32_t* error_word = nullptr;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int64_t row_blocks() const {
    if (offsets.data == nullptr || groups == 0) return int64_t{groups} * source.row_blocks();
    return source.row_blocks() + groups - 1;
  }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE ScaleMatrix slab(int32_t group) const {
    ScaleMatrix own = source;
    own.data += group * group_stride;
    return own;
  }
};

// Swizzles each matrix into the buffer, one after another, and writes where it starts.
struct TransformStep {
  std::span<const raggedmm_tensor> tensors;
  bool are_transposed = false;
  uint8_t* buffer = nullptr;
  uint8_t** pointers = nullptr;

  [[nodiscard]] ScaleMatrix matrix(size_t index) const {
    const raggedmm_tensor& tensor = tensors[index];
    const int rows = are_transposed ? 1 : 0;
    return {static_cast<const uint8_t*>(tensor.data), stride_of(tensor, rows), stride_of(tensor, 1 - rows),
            static_cast<int32_t>(tensor.shape[rows]), static_cast<int32_t>(tensor.shape[1 - rows])};
  }
};

}  // namespace raggedmm
