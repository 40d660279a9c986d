// What a GEMM kernel can do, and what a product needs. The planner and `raggedmm check` choose a
// variant by this alone.
#pragma once

#include <cstdint>

#include "core/enum_set.hpp"
#include "core/request.hpp"
#include "kernels/gemm/pipeline/geometry.hpp"
#include "kernels/gemm/portable/geometry.hpp"
#include "kernels/gemm/sm90/streaming/geometry.hpp"

namespace raggedmm {

// Named as in BLAS, for row-major operands: nt is a forward pass, nn an input gradient, and tn and tt serve
// slabs whose rows are contiguous. wgrad is tn with groups that split the reduction.
enum class GemmLayout : uint8_t { kNt, kNn, kTn, kTt, kWgrad };

constexpr GemmLayout layout_of(pipeline::Major left, pipeline::Major right, bool ragged_depth) {
  using enum pipeline::Major;
  if (ragged_depth) return GemmLayout::kWgrad;
  if (left == kK) return right == kK ? GemmLayout::kNt : GemmLayout::kNn;
  return right == kK ? GemmLayout::kTt : GemmLayout::kTn;
}

// How two operands' formats are multiplied. A left operand that was expanded beforehand counts as 16-bit.
constexpr pipeline::Method method_of(Format left, Format right) {
  using enum pipeline::Method;
  if (right == Format::kNone) return kPlain;
  if (is_integer(right)) return kExpandIntegers;
  if (left == Format::kNone) return has_nibbles(right) ? kExpandNibbles : kExpandBytes;
  if (has_fp32_scales(left)) return has_nibbles(right) ? kNibblesToFp8 : kFp8;
  if (!has_nibbles(left)) return kMxFp8;
  return scale_dtype(left) == DType::kE8M0 ? kMxFp4 : kNvFp4;
}

enum class Extra : uint8_t {
  kLists,
  kAnyOutput,   // FP32, accumulated, or in any strides
  kLowRank,     // a low-rank term joins its sums
  kScale,       // of its sums
  kRoughEdges,  // an odd number of columns, or rows of `left` that end inside 16 bytes
  kGather,      // beside a fused activation
};

struct Needs {
  Backend backend;
  DType dtype;
  GemmLayout layout;
  pipeline::Method method;
  Fusion fusion;
  Format out_format;
  int32_t features;  // of a fused activation
  EnumSet<Extra> extras;
};

struct Abilities {
  Backend backend;
  DType dtype;
  EnumSet<GemmLayout> layouts;
  EnumSet<pipeline::Method> methods;
  EnumSet<Fusion> fusions = {Fusion::kNone};
  EnumSet<Format> out_formats = {Format::kNone};
  int32_t feature_step = 1;
  EnumSet<Extra> extras;
  // Among variants that serve, these tell which is the faster.
  int cluster_size = 1;
  bool is_tall = false;  // it is the one for large groups
  bool streams = false;  // it is the one for groups of few rows
  int blocks_per_sm = 1;

  [[nodiscard]] constexpr bool serve(const Needs& needs) const {
    return layouts.has(needs.layout) && methods.has(needs.method) && backend == needs.backend &&
           dtype == needs.dtype && fusions.has(needs.fusion) && out_formats.has(needs.out_format) &&
           extras.has_all(needs.extras) && needs.features % feature_step == 0;
  }
};

constexpr EnumSet<pipeline::Method> methods_that_expand_to(DType dtype) {
  using enum pipeline::Method;
  const bool is_bf16 = dtype == DType::kBFloat16;
  return EnumSet{kExpandIntegers}.add(kExpandBytes, is_bf16).add(kExpandNibbles, is_bf16);
}

constexpr Abilities abilities_of(const pipeline::Geometry& own) {
  using enum Extra;
  const pipeline::Method method = own.is_tall() ? pipeline::Method::kFp8 : own.method;
  return {.backend = own.is_blackwell ? Backend::kSm100 : Backend::kSm90,
          .dtype = own.dtype,
          .layouts = {layout_of(own.left, own.right, own.ragged_depth)},
          .methods = own.loads_strips() ? EnumSet{method} : methods_that_expand_to(own.dtype),
          .fusions = {own.fusion},
          .out_formats = EnumSet{Format::kNone}
                             .add(Format::kFp8Block1x128, own.quantizes_result())
                             .add(own.format(), own.writes_own_format()),
          // A strip has one scale of square blocks.
          .feature_step = own.quantizes_result() || own.method == pipeline::Method::kExpandBytes
                              ? pipeline::kMmaRows
                              : kOctet,
          .extras = EnumSet{kLists, kRoughEdges}
                        .add(kAnyOutput, (!own.is_tall() || own.ragged_depth) && !own.expands_across())
                        .add(kLowRank, own.takes_low_rank())
                        .add(kScale, own.method == pipeline::Method::kPlain)
                        .add(kGather, own.can_gather()),
          .cluster_size = own.cluster_size,
          .is_tall = own.is_tall(),
          .blocks_per_sm = own.blocks_per_sm()};
}

constexpr Abilities abilities_of(const portable::Geometry& own) {
  using enum GemmLayout;
  using enum pipeline::Method;
  using enum Extra;
  const bool takes_fp8 = own.dtype == DType::kBFloat16;
  const auto quantized = methods_that_expand_to(own.dtype).add(kFp8, takes_fp8).add(kNibblesToFp8, takes_fp8);
  return {.backend = Backend::kPortable,
          .dtype = own.dtype,
          .layouts = EnumSet{kNt, kNn}
                         .add(kTn, own.takes_any_layout())
                         .add(kTt, own.takes_any_layout())
                         .add(kWgrad, own.takes_ragged_depth()),
          .methods = own.expands ? EnumSet(quantized).add(kMxFp8, own.takes_ragged_depth()) : EnumSet{kPlain},
          .fusions = {own.fusion},
          .feature_step = own.fusion == Fusion::kNone ? 1 : kOctet,
          .extras = {kLists, kAnyOutput, kRoughEdges},
          .is_tall = !own.is_short(),
          .blocks_per_sm = portable::kBlocksPerSm};
}

constexpr Abilities abilities_of(const streaming::Geometry& own) {
  using enum Extra;
  return {.backend = Backend::kSm90,
          .dtype = own.dtype,
          .layouts = {GemmLayout::kNt},
          .methods = {own.method},
          .fusions = {Fusion::kNone, Fusion::kActivation},
          .out_formats = EnumSet{Format::kNone}.add(Format::kFp8Block1x128, own.is_fp8()),
          .extras = {kGather},
          .streams = true,
          .blocks_per_sm = streaming::kBlocksPerSm};
}

}  // namespace raggedmm
