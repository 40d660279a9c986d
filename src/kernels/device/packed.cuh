// Neighbouring elements of a row, as they lie in memory, so that one instruction moves them all.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/codes.hpp"
#include "core/dtype.hpp"
#include "core/problem.hpp"
#include "kernels/isa/narrow_floats.cuh"
#include "kernels/isa/threads.cuh"

namespace raggedmm::device {

template <DType kDType, int kCount>
struct alignas(kCount* size_of(kDType)) Packed {
  static constexpr bool kIsWide = kDType == DType::kFloat32;
  static constexpr int kBytes = kCount * size_of(kDType);
  uint32_t words[kBytes / 4];

  // Rounds value(0), value(1) and so on.
  template <class Value>
  static RAGGEDMM_DEVICE Packed of(const Value& value) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) {
      if constexpr (kIsWide) {
        packed.words[i] = bits_of(value(i));
      } else {
        packed.words[i] = isa::round_pair<kDType>(value(2 * i), value(2 * i + 1));
      }
    }
    return packed;
  }

  RAGGEDMM_DEVICE float operator[](int index) const {
    if constexpr (kDType == DType::kBFloat16) {
      if (index % 2 == 1) return isa::widen<DType::kFloat32>(words[index / 2] & 0xFFFF0000);
    }
    return isa::widen<kDType>(bits_at(index));
  }

  // In a matrix with aligned rows.
  static RAGGEDMM_DEVICE Packed& at(const Matrix& matrix, int64_t offset) {
    return *reinterpret_cast<Packed*>(
        static_cast<std::conditional_t<kIsWide, uint32_t, uint16_t>*>(matrix.data) + offset);
  }

  // These two take any strides and alignment. Elements from `columns` on read as zero, and are not written.
  static RAGGEDMM_DEVICE Packed load(const Matrix& matrix, int64_t row_offset, int32_t column,
                                     int32_t columns) {
    const Element* first = address_of(matrix, row_offset, column);
    if (is_whole(matrix, first, column, columns)) return *reinterpret_cast<const Packed*>(first);
    Packed packed{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (column + i < columns) packed.add_bits(i, first[i * matrix.column_stride]);
    }
    return packed;
  }

  RAGGEDMM_DEVICE void store(const Matrix& matrix, int64_t row_offset, int32_t column,
                             int32_t columns) const {
    Element* first = address_of(matrix, row_offset, column);
    if (is_whole(matrix, first, column, columns)) {
      *reinterpret_cast<Packed*>(first) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (column + i < columns) first[i * matrix.column_stride] = static_cast<Element>(bits_at(i));
    }
  }

 private:
  using Element = std::conditional_t<kIsWide, uint32_t, uint16_t>;

  [[nodiscard]] RAGGEDMM_DEVICE uint32_t bits_at(int index) const {
    return kIsWide ? words[index] : words[index / 2] >> index % 2 * 16;
  }
  RAGGEDMM_DEVICE void add_bits(int index, uint32_t bits) {
    words[kIsWide ? index : index / 2] |= kIsWide ? bits : bits << index % 2 * 16;
  }
  static RAGGEDMM_DEVICE Element* address_of(const Matrix& matrix, int64_t row_offset, int32_t column) {
    return static_cast<Element*>(matrix.data) + row_offset + column * matrix.column_stride;
  }
  static RAGGEDMM_DEVICE bool is_whole(const Matrix& matrix, const Element* first, int32_t column,
                                       int32_t columns) {
    return matrix.column_stride == 1 && column + kCount <= columns &&
           reinterpret_cast<uintptr_t>(first) % kBytes == 0;
  }
};

}  // namespace raggedmm::device
