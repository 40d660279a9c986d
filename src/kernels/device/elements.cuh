// Single elements of a tensor that is either FP32 or of a kernel's own 16-bit type.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"
#include "kernels/isa/narrow_floats.cuh"

namespace raggedmm::device {

// Loading and widening are apart so that a load can stay in flight until its value is needed.
template <DType k16Bit>
struct Elements {
  void* data;
  bool is_wide;

  RAGGEDMM_DEVICE Elements(void* data, DType dtype) : data(data), is_wide(dtype == DType::kFloat32) {}

  [[nodiscard]] RAGGEDMM_DEVICE uint32_t load_bits(int64_t offset) const {
    return is_wide ? static_cast<const uint32_t*>(data)[offset] : static_cast<const uint16_t*>(data)[offset];
  }

  // The one value whose addition changes no bit.
  [[nodiscard]] RAGGEDMM_DEVICE uint32_t minus_zero() const { return is_wide ? 0x80000000 : 0x8000; }

  [[nodiscard]] RAGGEDMM_DEVICE float widen(uint32_t bits) const {
    return is_wide ? isa::widen<DType::kFloat32>(bits) : isa::widen<k16Bit>(bits);
  }

  RAGGEDMM_DEVICE void store(int64_t offset, float value) const {
    if (is_wide) {
      static_cast<float*>(data)[offset] = value;
    } else {
      static_cast<uint16_t*>(data)[offset] = static_cast<uint16_t>(isa::round_pair<k16Bit>(value, 0.0F));
    }
  }
};

}  // namespace raggedmm::device
