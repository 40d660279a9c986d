// The closed table of GEMM kernels. It drives instantiation, choice and tests: the build counts its lines.
#pragma once

#include <array>

#include "sm90/geometry.hpp"

namespace raggedmm::runtime {

struct Variant {
  const char* name;
  sm90::Geometry geometry;

  // The one FP32 kernel takes every layout, and has no geometry beyond its dtype.
  [[nodiscard]] constexpr bool is_fp32() const { return geometry.dtype == DType::kFloat32; }
};

// A name is sm90_<dtype>_<layout>_<tallest tile>x<blocks in a cluster>. The layouts are named as in BLAS,
// for row-major operands: nt is a forward pass, nn an input gradient, and tn and tt serve slabs whose rows
// are contiguous. wgrad is tn with groups that split the reduction.
inline constexpr std::array kVariants = [] {
  using enum DType;
  using enum sm90::Major;
  return std::array{
      Variant{"sm90_bf16_nt_64x1", {kBFloat16, kK, kK, false, 64, 1}},
      Variant{"sm90_bf16_nt_256x1", {kBFloat16, kK, kK, false, 256, 1}},
      Variant{"sm90_bf16_nt_256x2", {kBFloat16, kK, kK, false, 256, 2}},
      Variant{"sm90_bf16_nn_64x1", {kBFloat16, kK, kMN, false, 64, 1}},
      Variant{"sm90_bf16_nn_256x1", {kBFloat16, kK, kMN, false, 256, 1}},
      Variant{"sm90_bf16_nn_256x2", {kBFloat16, kK, kMN, false, 256, 2}},
      Variant{"sm90_bf16_wgrad_256x1", {kBFloat16, kMN, kMN, true, 256, 1}},
      Variant{"sm90_bf16_wgrad_256x2", {kBFloat16, kMN, kMN, true, 256, 2}},
      Variant{"sm90_bf16_tn_256x1", {kBFloat16, kMN, kMN, false, 256, 1}},
      Variant{"sm90_bf16_tn_256x2", {kBFloat16, kMN, kMN, false, 256, 2}},
      Variant{"sm90_bf16_tt_256x1", {kBFloat16, kMN, kK, false, 256, 1}},
      Variant{"sm90_bf16_tt_256x2", {kBFloat16, kMN, kK, false, 256, 2}},
      Variant{"sm90_fp16_nt_64x1", {kFloat16, kK, kK, false, 64, 1}},
      Variant{"sm90_fp16_nt_256x1", {kFloat16, kK, kK, false, 256, 1}},
      Variant{"sm90_fp16_nt_256x2", {kFloat16, kK, kK, false, 256, 2}},
      Variant{"sm90_fp16_nn_64x1", {kFloat16, kK, kMN, false, 64, 1}},
      Variant{"sm90_fp16_nn_256x1", {kFloat16, kK, kMN, false, 256, 1}},
      Variant{"sm90_fp16_nn_256x2", {kFloat16, kK, kMN, false, 256, 2}},
      Variant{"sm90_fp16_wgrad_256x1", {kFloat16, kMN, kMN, true, 256, 1}},
      Variant{"sm90_fp16_wgrad_256x2", {kFloat16, kMN, kMN, true, 256, 2}},
      Variant{"sm90_fp16_tn_256x1", {kFloat16, kMN, kMN, false, 256, 1}},
      Variant{"sm90_fp16_tn_256x2", {kFloat16, kMN, kMN, false, 256, 2}},
      Variant{"sm90_fp16_tt_256x1", {kFloat16, kMN, kK, false, 256, 1}},
      Variant{"sm90_fp16_tt_256x2", {kFloat16, kMN, kK, false, 256, 2}},
      Variant{"portable_fp32", {kFloat32}},
  };
}();

}  // namespace raggedmm::runtime
