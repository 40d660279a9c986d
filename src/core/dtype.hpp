// The element types, and their names in messages.
#pragma once

#include <cstdint>

#include "raggedmm/raggedmm.h"

namespace raggedmm {

enum class DType : int32_t {
  kBFloat16 = RAGGEDMM_BFLOAT16,
  kFloat16 = RAGGEDMM_FLOAT16,
  kFloat32 = RAGGEDMM_FLOAT32,
  kInt32 = RAGGEDMM_INT32,
  kInt64 = RAGGEDMM_INT64,
  kUInt8 = RAGGEDMM_UINT8,
  kE4M3 = RAGGEDMM_FLOAT8_E4M3,
  kE8M0 = RAGGEDMM_FLOAT8_E8M0,
};

constexpr int size_of(DType dtype) {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  if (dtype >= DType::kUInt8) return 1;
  return dtype == DType::kInt64 ? 8 : 4;
}

// Null for a value that is no dtype.
constexpr const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat16:
      return "float16";
    case DType::kFloat32:
      return "float32";
    case DType::kInt32:
      return "int32";
    case DType::kInt64:
      return "int64";
    case DType::kUInt8:
      return "uint8";
    case DType::kE4M3:
      return "float8_e4m3fn";
    case DType::kE8M0:
      return "float8_e8m0fnu";
  }
  return nullptr;
}

}  // namespace raggedmm
