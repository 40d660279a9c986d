// The closed table of GEMM kernels. It drives instantiation, choice and tests: the build counts its lines.
#pragma once

#include <array>
#include <string_view>

#include "kernels/gemm/abilities.hpp"

namespace raggedmm {

// It has one of the three geometries.
struct Variant {
  const char* name;
  pipeline::Geometry geometry;
  portable::Geometry portable;
  streaming::Geometry streaming;
  Abilities abilities;

  constexpr Variant(const char* own_name, pipeline::Geometry own, portable::Geometry other = {})
      : name(own_name),
        geometry(own),
        portable(other),
        abilities(other.max_rows > 0 ? abilities_of(other) : abilities_of(own)) {}
  constexpr Variant(const char* own_name, streaming::Geometry own)
      : name(own_name), streaming(own), abilities(abilities_of(own)) {}

  [[nodiscard]] constexpr bool is_portable() const { return abilities.backend == Backend::kPortable; }
};

// A name is <GPU>_<dtype>_<layout>_<whether blocks work singly or as a CTA pair>. The layer's kernels also
// name what they fuse. Those for quantized operands are nt unless they say otherwise, and name their format,
// or the bits of their weights and activations. Names are public, but the planner reads nothing out of one.
inline constexpr std::array kVariants = [] {
  using enum DType;
  using enum Fusion;
  using enum pipeline::Major;
  using enum pipeline::Method;
  using Streaming = streaming::Geometry;
  return std::array{
      Variant{"sm90_bf16_nt_single", {kBFloat16, kK, kK, false, 1}},
      Variant{"sm90_bf16_nt_pair", {kBFloat16, kK, kK, false, 2}},
      Variant{"sm90_bf16_nn_single", {kBFloat16, kK, kMN, false, 1}},
      Variant{"sm90_bf16_nn_pair", {kBFloat16, kK, kMN, false, 2}},
      Variant{"sm90_bf16_wgrad_single", {kBFloat16, kMN, kMN, true, 1}},
      Variant{"sm90_bf16_wgrad_pair", {kBFloat16, kMN, kMN, true, 2}},
      Variant{"sm90_bf16_tn_single", {kBFloat16, kMN, kMN, false, 1}},
      Variant{"sm90_bf16_tn_pair", {kBFloat16, kMN, kMN, false, 2}},
      Variant{"sm90_bf16_tt_single", {kBFloat16, kMN, kK, false, 1}},
      Variant{"sm90_bf16_tt_pair", {kBFloat16, kMN, kK, false, 2}},
      Variant{"sm90_fp16_nt_single", {kFloat16, kK, kK, false, 1}},
      Variant{"sm90_fp16_nt_pair", {kFloat16, kK, kK, false, 2}},
      Variant{"sm90_fp16_nn_single", {kFloat16, kK, kMN, false, 1}},
      Variant{"sm90_fp16_nn_pair", {kFloat16, kK, kMN, false, 2}},
      Variant{"sm90_fp16_wgrad_single", {kFloat16, kMN, kMN, true, 1}},
      Variant{"sm90_fp16_wgrad_pair", {kFloat16, kMN, kMN, true, 2}},
      Variant{"sm90_fp16_tn_single", {kFloat16, kMN, kMN, false, 1}},
      Variant{"sm90_fp16_tn_pair", {kFloat16, kMN, kMN, false, 2}},
      Variant{"sm90_fp16_tt_single", {kFloat16, kMN, kK, false, 1}},
      Variant{"sm90_fp16_tt_pair", {kFloat16, kMN, kK, false, 2}},
      Variant{"portable_fp32", {}, {kFloat32, 64}},
      Variant{"sm90_bf16_nt_activation_single", {kBFloat16, kK, kK, false, 1, kActivation}},
      Variant{"sm90_bf16_nt_activation_pair", {kBFloat16, kK, kK, false, 2, kActivation}},
      Variant{"sm90_bf16_nt_gradient_pair", {kBFloat16, kK, kK, false, 2, kGradient}},
      Variant{"sm90_bf16_nn_activation_single", {kBFloat16, kK, kMN, false, 1, kActivation}},
      Variant{"sm90_bf16_nn_activation_pair", {kBFloat16, kK, kMN, false, 2, kActivation}},
      Variant{"sm90_bf16_nn_gradient_pair", {kBFloat16, kK, kMN, false, 2, kGradient}},
      Variant{"sm90_fp16_nt_activation_single", {kFloat16, kK, kK, false, 1, kActivation}},
      Variant{"sm90_fp16_nt_activation_pair", {kFloat16, kK, kK, false, 2, kActivation}},
      Variant{"sm90_fp16_nt_gradient_pair", {kFloat16, kK, kK, false, 2, kGradient}},
      Variant{"sm90_fp16_nn_activation_single", {kFloat16, kK, kMN, false, 1, kActivation}},
      Variant{"sm90_fp16_nn_activation_pair", {kFloat16, kK, kMN, false, 2, kActivation}},
      Variant{"sm90_fp16_nn_gradient_pair", {kFloat16, kK, kMN, false, 2, kGradient}},
      Variant{"sm90_fp8_single", {kBFloat16, kK, kK, false, 1, kNone, kFp8}},
      Variant{"sm90_fp8_tall_pair", {kBFloat16, kK, kK, false, 2, kNone, kTallFp8}},
      Variant{"sm90_fp8_tall_activation_pair", {kBFloat16, kK, kK, false, 2, kActivation, kTallFp8}},
      Variant{"sm90_w8a16_single", {kBFloat16, kK, kK, false, 1, kNone, kExpandBytes}},
      Variant{"sm90_w8a16_pair", {kBFloat16, kK, kK, false, 2, kNone, kExpandBytes}},
      Variant{"sm90_w4a16_single", {kBFloat16, kK, kK, false, 1, kNone, kExpandNibbles}},
      Variant{"sm90_w4a16_pair", {kBFloat16, kK, kK, false, 2, kNone, kExpandNibbles}},
      Variant{"portable_bf16_short", {}, {kBFloat16, 32}},
      Variant{"portable_bf16_tall", {}, {kBFloat16, 128}},
      Variant{"portable_fp16_short", {}, {kFloat16, 32}},
      Variant{"portable_fp16_tall", {}, {kFloat16, 128}},
      Variant{"portable_quantized_short", {}, {kBFloat16, 32, true}},
      Variant{"portable_quantized_tall", {}, {kBFloat16, 64, true}},
      Variant{"sm100_bf16_nt_single", {kBFloat16, kK, kK, false, 1, kNone, kPlain, true}},
      Variant{"sm100_bf16_nt_pair", {kBFloat16, kK, kK, false, 2, kNone, kPlain, true}},
      Variant{"sm100_bf16_nn_single", {kBFloat16, kK, kMN, false, 1, kNone, kPlain, true}},
      Variant{"sm100_bf16_nn_pair", {kBFloat16, kK, kMN, false, 2, kNone, kPlain, true}},
      Variant{"sm100_bf16_wgrad_single", {kBFloat16, kMN, kMN, true, 1, kNone, kPlain, true}},
      Variant{"sm100_bf16_wgrad_pair", {kBFloat16, kMN, kMN, true, 2, kNone, kPlain, true}},
      Variant{"sm100_bf16_tn_single", {kBFloat16, kMN, kMN, false, 1, kNone, kPlain, true}},
      Variant{"sm100_bf16_tn_pair", {kBFloat16, kMN, kMN, false, 2, kNone, kPlain, true}},
      Variant{"sm100_bf16_tt_single", {kBFloat16, kMN, kK, false, 1, kNone, kPlain, true}},
      Variant{"sm100_bf16_tt_pair", {kBFloat16, kMN, kK, false, 2, kNone, kPlain, true}},
      Variant{"sm100_fp16_nt_single", {kFloat16, kK, kK, false, 1, kNone, kPlain, true}},
      Variant{"sm100_fp16_nt_pair", {kFloat16, kK, kK, false, 2, kNone, kPlain, true}},
      Variant{"sm100_fp16_nn_single", {kFloat16, kK, kMN, false, 1, kNone, kPlain, true}},
      Variant{"sm100_fp16_nn_pair", {kFloat16, kK, kMN, false, 2, kNone, kPlain, true}},
      Variant{"sm100_fp16_wgrad_single", {kFloat16, kMN, kMN, true, 1, kNone, kPlain, true}},
      Variant{"sm100_fp16_wgrad_pair", {kFloat16, kMN, kMN, true, 2, kNone, kPlain, true}},
      Variant{"sm100_fp16_tn_single", {kFloat16, kMN, kMN, false, 1, kNone, kPlain, true}},
      Variant{"sm100_fp16_tn_pair", {kFloat16, kMN, kMN, false, 2, kNone, kPlain, true}},
      Variant{"sm100_fp16_tt_single", {kFloat16, kMN, kK, false, 1, kNone, kPlain, true}},
      Variant{"sm100_fp16_tt_pair", {kFloat16, kMN, kK, false, 2, kNone, kPlain, true}},
      Variant{"sm100_mxfp8_single", {kBFloat16, kK, kK, false, 1, kNone, kMxFp8, true}},
      Variant{"sm100_mxfp8_pair", {kBFloat16, kK, kK, false, 2, kNone, kMxFp8, true}},
      Variant{"sm100_mxfp8_wgrad_single", {kBFloat16, kK, kK, true, 1, kNone, kMxFp8, true}},
      Variant{"sm100_mxfp8_wgrad_pair", {kBFloat16, kK, kK, true, 2, kNone, kMxFp8, true}},
      Variant{"sm100_mxfp4_single", {kBFloat16, kK, kK, false, 1, kNone, kMxFp4, true}},
      Variant{"sm100_mxfp4_pair", {kBFloat16, kK, kK, false, 2, kNone, kMxFp4, true}},
      Variant{"sm100_nvfp4_single", {kBFloat16, kK, kK, false, 1, kNone, kNvFp4, true}},
      Variant{"sm100_nvfp4_pair", {kBFloat16, kK, kK, false, 2, kNone, kNvFp4, true}},
      Variant{"sm90_w4a16_activation_pair", {kBFloat16, kK, kK, false, 2, kActivation, kExpandNibbles}},
      Variant{"sm90_w8a16_nn_pair", {kBFloat16, kK, kMN, false, 2, kNone, kExpandBytes}},
      Variant{"sm90_w4a16_nn_pair", {kBFloat16, kK, kMN, false, 2, kNone, kExpandNibbles}},
      Variant{"sm90_bf16_streaming", Streaming{kBFloat16, kPlain}},
      Variant{"sm90_fp16_streaming", Streaming{kFloat16, kPlain}},
      Variant{"sm90_fp8_streaming", Streaming{kBFloat16, kFp8}},
      Variant{"sm90_w8a16_streaming", Streaming{kBFloat16, kExpandBytes}},
      Variant{"sm90_w4a16_streaming", Streaming{kBFloat16, kExpandNibbles}},
      Variant{"sm90_w8a16_activation_pair", {kBFloat16, kK, kK, false, 2, kActivation, kExpandBytes}},
      Variant{"sm90_int4_single", {kBFloat16, kK, kK, false, 1, kNone, kExpandIntegers}},
      Variant{"sm90_int4_pair", {kBFloat16, kK, kK, false, 2, kNone, kExpandIntegers}},
      Variant{"sm90_int4_activation_pair", {kBFloat16, kK, kK, false, 2, kActivation, kExpandIntegers}},
      Variant{"sm90_int4_nn_pair", {kBFloat16, kK, kMN, false, 2, kNone, kExpandIntegers}},
      Variant{"sm90_int4_streaming", Streaming{kBFloat16, kExpandIntegers}},
      Variant{"sm90_int4fp16_single", {kFloat16, kK, kK, false, 1, kNone, kExpandIntegers}},
      Variant{"sm90_int4fp16_pair", {kFloat16, kK, kK, false, 2, kNone, kExpandIntegers}},
      Variant{"sm90_int4fp16_activation_pair", {kFloat16, kK, kK, false, 2, kActivation, kExpandIntegers}},
      Variant{"sm90_int4fp16_nn_pair", {kFloat16, kK, kMN, false, 2, kNone, kExpandIntegers}},
      Variant{"sm90_int4fp16_streaming", Streaming{kFloat16, kExpandIntegers}},
      Variant{"portable_int4fp16_short", {}, {kFloat16, 32, true}},
      Variant{"portable_int4fp16_tall", {}, {kFloat16, 64, true}},
      Variant{"sm90_w4a8_pair", {kBFloat16, kK, kK, false, 2, kNone, kNibblesToFp8}},
      Variant{"sm90_w4a8_streaming", Streaming{kBFloat16, kNibblesToFp8}},
      Variant{"sm90_w4a8_activation_pair", {kBFloat16, kK, kK, false, 2, kActivation, kNibblesToFp8}},
      Variant{"sm90_fp8_wgrad_pair", {kBFloat16, kK, kK, true, 2, kNone, kTallFp8}},
      Variant{"sm100_bf16_nt_activation_single", {kBFloat16, kK, kK, false, 1, kActivation, kPlain, true}},
      Variant{"sm100_bf16_nt_activation_pair", {kBFloat16, kK, kK, false, 2, kActivation, kPlain, true}},
      Variant{"sm100_bf16_nt_gradient_pair", {kBFloat16, kK, kK, false, 2, kGradient, kPlain, true}},
      Variant{"sm100_bf16_nn_activation_single", {kBFloat16, kK, kMN, false, 1, kActivation, kPlain, true}},
      Variant{"sm100_bf16_nn_activation_pair", {kBFloat16, kK, kMN, false, 2, kActivation, kPlain, true}},
      Variant{"sm100_bf16_nn_gradient_pair", {kBFloat16, kK, kMN, false, 2, kGradient, kPlain, true}},
      Variant{"sm100_fp16_nt_activation_single", {kFloat16, kK, kK, false, 1, kActivation, kPlain, true}},
      Variant{"sm100_fp16_nt_activation_pair", {kFloat16, kK, kK, false, 2, kActivation, kPlain, true}},
      Variant{"sm100_fp16_nt_gradient_pair", {kFloat16, kK, kK, false, 2, kGradient, kPlain, true}},
      Variant{"sm100_fp16_nn_activation_single", {kFloat16, kK, kMN, false, 1, kActivation, kPlain, true}},
      Variant{"sm100_fp16_nn_activation_pair", {kFloat16, kK, kMN, false, 2, kActivation, kPlain, true}},
      Variant{"sm100_fp16_nn_gradient_pair", {kFloat16, kK, kMN, false, 2, kGradient, kPlain, true}},
      Variant{"sm100_mxfp8_activation_pair", {kBFloat16, kK, kK, false, 2, kActivation, kMxFp8, true}},
      Variant{"sm100_mxfp4_activation_pair", {kBFloat16, kK, kK, false, 2, kActivation, kMxFp4, true}},
      Variant{"sm100_nvfp4_activation_pair", {kBFloat16, kK, kK, false, 2, kActivation, kNvFp4, true}},
      Variant{"sm100_wxa16_single", {kBFloat16, kK, kK, false, 1, kNone, kExpandInStage, true}},
      Variant{"sm100_wxa16_nn_single", {kBFloat16, kK, kMN, false, 1, kNone, kExpandInStage, true}},
      Variant{"sm100_wxa16_activation_single",
              {kBFloat16, kK, kK, false, 1, kActivation, kExpandInStage, true}},
      Variant{"sm100_int4fp16_single", {kFloat16, kK, kK, false, 1, kNone, kExpandInStage, true}},
      Variant{"sm100_int4fp16_nn_single", {kFloat16, kK, kMN, false, 1, kNone, kExpandInStage, true}},
      Variant{"sm100_int4fp16_activation_single",
              {kFloat16, kK, kK, false, 1, kActivation, kExpandInStage, true}},
      Variant{"portable_bf16_activation_short", {}, {kBFloat16, 32, false, kActivation}},
      Variant{"portable_bf16_activation_tall", {}, {kBFloat16, 128, false, kActivation}},
      Variant{"portable_bf16_gradient_tall", {}, {kBFloat16, 128, false, kGradient}},
      Variant{"portable_fp16_activation_short", {}, {kFloat16, 32, false, kActivation}},
      Variant{"portable_fp16_activation_tall", {}, {kFloat16, 128, false, kActivation}},
      Variant{"portable_fp16_gradient_tall", {}, {kFloat16, 128, false, kGradient}},
  };
}();

// Null for no name, or an unknown one.
constexpr const Variant* find_variant(const char* name) {
  if (name == nullptr) return nullptr;
  for (const Variant& variant : kVariants) {
    if (std::string_view(variant.name) == name) return &variant;
  }
  return nullptr;
}

}  // namespace raggedmm
