// Quantized operands: the bit tricks that expand them, the choice of kernels, and what only C can get wrong.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <functional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "call.hpp"
#include "kernels/device/expand.cuh"
#include "kernels/gemm/variants.hpp"
#include "plan/choice.hpp"
#include "plan/launch_header.hpp"
#include "raggedmm/raggedmm.hpp"
#include "request.hpp"

namespace raggedmm {
namespace {

using testing::HasSubstr;

std::array<uint32_t, 2> bits_after_scaling(uint32_t pair) {
  return {bits_of(float_of(pair << 16) * 0x1p126F), bits_of(float_of(pair & 0xFFFF0000) * 0x1p126F)};
}

std::array<uint32_t, 2> bits_of_codes(uint32_t byte) {
  constexpr std::array kValues = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  const auto of = [&](uint32_t code) { return bits_of(code < 8 ? kValues[code] : -kValues[code - 8]); };
  return {of(byte % 16), of(byte / 16)};
}

TEST(Expand, GivesEveryPairOfCodesWhateverItsNeighbours) {
  for (uint32_t byte = 0; byte < 256; ++byte) {
    ASSERT_EQ(bits_after_scaling(device::expand_stored(byte)), bits_of_codes(byte));
    for (uint32_t other = 0; other < 256; ++other) {
      for (int pair = 0; pair < 4; ++pair) {
        uint32_t word = 0;
        for (int each = 0; each < 4; ++each) word |= prepared_bits(each == pair ? byte : other, each);
        ASSERT_EQ(bits_after_scaling(device::expand_prepared(word, pair)), bits_of_codes(byte));
        ASSERT_EQ(device::expand_prepared_half(word, pair / 2, pair % 2),
                  device::expand_prepared(word, pair));
        const uint32_t nibbles = (byte % 16 | byte / 16 << 16) << 4 * pair;
        const uint32_t others = other * 0x0101'0101 & ~(0x000F'000FU << 4 * pair);
        ASSERT_EQ(bits_after_scaling(device::expand_nibbles_at(nibbles | others, pair)), bits_of_codes(byte));
      }
    }
  }
}

TEST(Quantized, ABareProductStreamsPrepared4BitWeightsOfFewGroups) {
  for (const auto& [groups, is_prepared, name] :
       {std::tuple(128, true, "sm90_w4a16_streaming"), std::tuple(129, true, "sm90_w4a16_single"),
        std::tuple(128, false, "sm90_w4a16_single")}) {
    Request request = request_of(QuantizedCall(4, RAGGEDMM_MXFP4).all);
    request.problem.shape.groups = groups;
    request.scales.right.is_prepared = is_prepared;
    EXPECT_STREQ(kVariants.at(plan::choose(request).variant).name, name);
  }
}

TEST(Quantized, ReachesEveryUnfusedVariant) {
  std::set<std::string> reached;
  for (const int64_t rows : {4, 200, 8192}) {
    for (const raggedmm_format format : {RAGGEDMM_FP8_128X128, RAGGEDMM_MXFP8, RAGGEDMM_MXFP4}) {
      QuantizedCall call(rows, format);
      reached.insert(plan_grouped_mm(call.all).variant);
      call.out.dtype = RAGGEDMM_FLOAT32;
      reached.insert(plan_grouped_mm(call.all).variant);
    }
    for (const Format format : {Format::kMxFp8, Format::kMxFp4, Format::kNvFp4}) {
      Request request = request_of(QuantizedCall(rows, RAGGEDMM_FP8_128X128).all);
      request.backend = Backend::kSm100;
      request.set_scales({.format = format, .blocks = {.column_stride = 1}},
                         {.format = format, .blocks = {.column_stride = 1}});
      reached.insert(kVariants.at(plan::choose(request).variant).name);
    }
    for (const Format format : {Format::kMxFp8, Format::kMxFp4}) {
      Request request = request_of(QuantizedCall(rows, RAGGEDMM_FP8_128X128).all);
      request.set_scales({}, {.format = format, .blocks = {.column_stride = 1}});
      request.problem.right = request.problem.right.transposed();
      request.problem.blocks_lie_across = true;
      reached.insert(kVariants.at(plan::choose(request).variant).name);
    }
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      Request request = request_of(QuantizedCall(rows, RAGGEDMM_MXFP4).all);
      request.problem.input_dtype = request.problem.out_dtype = dtype;
      request.set_scales({}, {.format = Format::kInt4, .blocks = {.column_stride = 1}, .block_bits = 5});
      for (const bool is_across : {false, true}) {
        if (is_across) request.problem.right = request.problem.right.transposed();
        request.problem.blocks_lie_across = is_across;
        for (const Backend backend : {Backend::kSm90, Backend::kSm100}) {
          request.backend = backend;
          reached.insert(kVariants.at(plan::choose(request).variant).name);
        }
      }
    }
    Request by_fp8 = request_of(QuantizedCall(rows, RAGGEDMM_FP8_128X128).all);
    by_fp8.set_scales(by_fp8.scales.left, {.format = Format::kMxFp4, .blocks = {.column_stride = 1}});
    reached.insert(kVariants.at(plan::choose(by_fp8).variant).name);
    Request gradient = request_of(QuantizedCall(rows, RAGGEDMM_FP8_128X128).all);
    gradient.problem.shape.split = Split::kDepth;
    reached.insert(kVariants.at(plan::choose(gradient).variant).name);
    const Scales mx{.format = Format::kMxFp8, .blocks = {.column_stride = 1}};
    gradient.set_scales(mx, mx);
    gradient.backend = Backend::kSm100;
    for (const int32_t max_sms : {0, 1}) {
      gradient.tuning.max_sms = max_sms;
      reached.insert(kVariants.at(plan::choose(gradient).variant).name);
    }
  }
  for (const Variant& variant : kVariants) {
    const bool is_for_layers = variant.abilities.streams &&
                               !variant.abilities.methods.has(pipeline::Method::kExpandBytes) &&
                               !variant.abilities.methods.has(pipeline::Method::kNibblesToFp8);
    const bool is_expected = !variant.is_portable() && !is_for_layers &&
                             !variant.abilities.methods.has(pipeline::Method::kPlain) &&
                             variant.abilities.fusions.has(Fusion::kNone);
    EXPECT_EQ(reached.contains(variant.name), is_expected) << variant.name;
  }
}

// The emulator cannot tell, as its kernels can read the host's memory.
TEST(Quantized, SendsEveryTableOfAFusedListToTheDevice) {
  const ListedMatrix on_host{};
  Request request{.problem = {.shape = {.groups = 1}}};
  for (Scales* scales : {&request.scales.right, &request.scales.up})
    scales->blocks.list = scales->global.list = scales->zero_points.list = &on_host;
  std::vector<std::byte> header(plan::launch_header_bytes(request));
  plan::pack_launch_header(header, header.data(), request);
  for (const Scales& scales : {request.scales.right, request.scales.up})
    EXPECT_THAT((std::array{scales.blocks.list, scales.global.list, scales.zero_points.list}),
                testing::Each(testing::Ne(&on_host)));
}

TEST(Quantized, RefusesMalformedScales) {
  using Change = std::function<void(QuantizedCall&)>;
  const std::vector<std::tuple<Change, const char*>> cases = {
      {[](auto& call) { call.of_b.struct_size = 8; }, "scales_b->struct_size is 8, expected 48"},
      {[](auto& call) { call.of_a.blocks_lie_across = 1; }, "scales_a->blocks_lie_across is set"},
      {[](auto& call) {
         call.of_b.blocks_lie_across = 1;
         call.of_a.format = call.of_b.format = RAGGEDMM_FP8_ROW;
         call.scale_a.rank = 1;
         call.scale_b.rank = 2;
         call.scale_b.shape[1] = call.b.shape[1];
       },
       "blocks lie across the reduction, expected bfloat16"},
      {[](auto& call) { call.of_b.format = 9; }, "scales_b has format 9, expected a raggedmm_format"},
      {[](auto& call) { call.of_b.scale = nullptr; }, "mat_b's scale is NULL"},
      {[](auto& call) { call.of_b.global_scale = &call.scale_a; }, "global_scale is given for fp8_128x128"},
      {[](auto& call) { call.of_b.is_prepared = 1; }, "expected that only of 4-bit formats"},
      {[](auto& call) { call.scale_b.shape[1] = 1; },
       "mat_b's scale has shape [4, 1, 2], expected [4, 2, 2]"},
      {[](auto& call) { call.scale_a.rank = 1; }, "mat_a's scale has shape [8], expected [8, 2]"},
      {[](auto& call) { call.scale_a.dtype = RAGGEDMM_BFLOAT16; }, "has dtype bfloat16, expected float32"},
      {[](auto& call) { call.scale_a.device = 1; }, "mat_a's scale is on cuda:1"},
      {[](auto& call) { call.scale_a.data = call.out.data; }, "overlaps mat_a's scale"},
      {[](auto& call) { call.b.dtype = RAGGEDMM_UINT8; }, "mat_b has dtype uint8, expected float8_e4m3fn"},
      {[](auto& call) { call.all.scales_a = call.all.scales_b = nullptr; }, "mat_a has dtype float8_e4m3fn"},
  };
  for (const auto& [change, message] : cases) {
    QuantizedCall call(8, RAGGEDMM_FP8_128X128);
    change(call);
    EXPECT_EQ(raggedmm_grouped_mm(&call.all), RAGGEDMM_INVALID_ARGUMENT) << message;
    EXPECT_THAT(raggedmm_last_error(), HasSubstr(message));
  }
}

TEST(Quantized, OnlyPreparedWeightsNeedAlignedScales) {
  QuantizedCall call(8, RAGGEDMM_MXFP4);
  call.scale_b.strides[1] = 10;
  EXPECT_EQ(plan_grouped_mm(call.all).copy_b, 0);
  call.of_b.is_prepared = 1;
  EXPECT_EQ(plan_grouped_mm(call.all).copy_b, 1);
  EXPECT_EQ(raggedmm_grouped_mm(&call.all), RAGGEDMM_UNSUPPORTED_LAYOUT);
}

TEST(Quantized, ABackwardPassGivesQuantizedWeightsNoGradient) {
  LayerCall call(8, 2, 4, 256, 256);
  const Tensor scale = gpu_tensor(20, {4}, RAGGEDMM_FLOAT32);
  const Quantization scales{sizeof scales, RAGGEDMM_FP8_TENSOR, 0, &scale};
  call.down.dtype = RAGGEDMM_FLOAT8_E4M3;
  call.experts.down_scales = &scales;
  EXPECT_NO_THROW(plan_layer(call.args));
  EXPECT_EQ(raggedmm_layer_backward(&call.args, &call.gradients), RAGGEDMM_INVALID_ARGUMENT);
  EXPECT_THAT(raggedmm_last_error(), HasSubstr("down is quantized and has no gradient"));
  call.grad_experts.down = nullptr;
  Plan plan{.struct_size = sizeof plan};
  EXPECT_EQ(raggedmm_layer_plan(&call.args, &call.gradients, &plan), RAGGEDMM_OK) << raggedmm_last_error();
}

TEST(Quantized, StructsFromBeforeTheirFieldsAreNotReadPastTheirEnds) {
  Plan plan{.struct_size = sizeof plan};
  const auto* nowhere = static_cast<const Quantization*>(address(8));
  const Call call = Call::forward(4, 8, 64, 64);
  GroupedMmArgs args = call.args();
  args.struct_size = 112;
  args.scales_a = args.scales_b = nowhere;
  EXPECT_EQ(raggedmm_grouped_mm_plan(&args, &plan), RAGGEDMM_OK);

  QuantizedCall quantized(8, RAGGEDMM_FP8_128X128);
  quantized.of_b.struct_size = 32;
  quantized.of_b.blocks_lie_across = 1;
  EXPECT_EQ(raggedmm_grouped_mm_plan(&quantized.all, &plan), RAGGEDMM_OK);

  LayerCall layer(8, 2, 4, 64, 64);
  layer.experts.struct_size = 80;
  layer.experts.gate_up_scales = layer.experts.down_scales = nowhere;
  layer.args.struct_size = 136;
  layer.args.activation_format = -1;
  EXPECT_EQ(raggedmm_layer_plan(&layer.args, nullptr, &plan), RAGGEDMM_OK);
}

TEST(Quantized, QuantizesPreparesAndMultipliesOnTheCpu) {
  std::array<float, 32> values{};
  values[3] = -24;
  std::array<uint8_t, 16> codes{};
  std::array<uint8_t, 16> prepared{};
  uint8_t byte = 0;
  const Tensor from = dense_tensor(values.data(), RAGGEDMM_FLOAT32, {1, 1, 32}, RAGGEDMM_CPU);
  const Tensor data = dense_tensor(codes.data(), RAGGEDMM_UINT8, {1, 1, 16}, RAGGEDMM_CPU);
  const Tensor scale = dense_tensor(&byte, RAGGEDMM_FLOAT8_E8M0, {1, 1, 1}, RAGGEDMM_CPU);
  Quantization scales{sizeof scales, RAGGEDMM_MXFP4, 0, &scale};
  quantize({.values = &from, .data = &data, .scales = &scales});
  EXPECT_EQ(std::tuple(codes[1], byte), std::tuple(0xF0, 129));

  const Tensor weights = dense_tensor(prepared.data(), RAGGEDMM_UINT8, {1, 1, 16}, RAGGEDMM_CPU);
  prepare(data, weights);
  scales.is_prepared = 1;
  std::array<uint16_t, 32> row{};
  row[3] = 0x4000;  // 2
  float sum = 0;
  const Tensor a = dense_tensor(row.data(), RAGGEDMM_BFLOAT16, {1, 1, 32}, RAGGEDMM_CPU);
  const Tensor b = transposed(weights);
  const Tensor out = dense_tensor(&sum, RAGGEDMM_FLOAT32, {1, 1, 1}, RAGGEDMM_CPU);
  grouped_mm({.mat_a = &a, .mat_b = &b, .out = &out, .scales_b = &scales});
  EXPECT_EQ(sum, -48);
}

}  // namespace
}  // namespace raggedmm
