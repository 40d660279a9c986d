// The layer's C interface: its plans, what only a C caller can get wrong, and what only one can ask for.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <functional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "call.hpp"
#include "kernels/gemm/variants.hpp"
#include "raggedmm/raggedmm.hpp"

namespace raggedmm {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Layer, RefusesMalformedArguments) {
  const std::vector<std::tuple<std::function<void(LayerCall&)>, const char*>> cases = {
      {[](auto& call) { call.args.experts = nullptr; }, "experts is NULL, expected a struct"},
      {[](auto& call) { call.experts.struct_size = 8; }, "experts->struct_size is 8, expected 128"},
      {[](auto& call) { call.experts.down = nullptr; }, "down is NULL, expected a tensor"},
      {[](auto& call) { call.args.topk_ids = nullptr; }, "topk_ids is NULL, expected a tensor"},
      {[](auto& call) { call.args.offs = &call.ids; }, "topk_ids is given with offs or counts"},
      {[](auto& call) { call.args.activation = 11; }, "activation is 11, expected 0 to 10"},
      {[](auto& call) { call.args.gate_up_order = -1; }, "gate_up_order is -1, expected 0 to 2"},
      {[](auto& call) { call.args.limit = -1; }, "limit is -1, expected a positive number"},
      {[](auto& call) { call.args.recipe = RAGGEDMM_BLOCK_FP8 | RAGGEDMM_MXFP8_RECIPE; },
       "recipe is 17, expected RAGGEDMM_BLOCK_FP8 or RAGGEDMM_MXFP8_RECIPE"},
      {[](auto& call) { call.args.recipe = RAGGEDMM_MXFP8_RECIPE | RAGGEDMM_FP8_PREACTIVATIONS; },
       "recipe has RAGGEDMM_FP8_PREACTIVATIONS, expected that only with RAGGEDMM_BLOCK_FP8"},
      {[](auto& call) { call.args.recipe = RAGGEDMM_MXFP8_RECIPE; }, "is mxfp8 and gate_up is not quantized"},
      {[](auto& call) { call.experts.up_bias = &call.x; }, "up_bias is given without up"},
      {[](auto& call) { call.out.data = static_cast<char*>(call.x.data) + 16; }, "overlaps x"},
      {[](auto& call) { call.pre.data = call.down.data; }, "overlaps down"},
      {[](auto& call) { call.pre.shape[0] = 100; }, "preactivations has shape [100, 64], expected [200, 64]"},
      {[](auto& call) { call.tuning.variant = "fast"; },
       "tuning.variant is 'fast', expected the name of a variant"},
      {[](auto& call) { call.args.workspace_bytes = 3; }, "workspace_bytes is 3, expected at least"},
      {[](auto& call) { call.args.workspace = nullptr; }, "workspace is NULL, expected"},
  };
  for (const auto& [change, message] : cases) {
    LayerCall call(100, 2, 4, 64, 32);
    change(call);
    EXPECT_EQ(raggedmm_moe_experts(&call.args), RAGGEDMM_INVALID_ARGUMENT) << message;
    EXPECT_THAT(raggedmm_last_error(), HasSubstr(message));
  }
}

TEST(Layer, RefusesMalformedCastsToMxFp8) {
  const Tensor weights = gpu_tensor(1, {2, 64, 96}, RAGGEDMM_BFLOAT16);
  const Tensor transposed = gpu_tensor(2, {2, 96, 64}, RAGGEDMM_FLOAT8_E4M3);
  const Tensor scale = gpu_tensor(3, {2, 64, 3}, RAGGEDMM_FLOAT8_E8M0);
  const Tensor transposed_scale = gpu_tensor(4, {2, 96, 2}, RAGGEDMM_UINT8);
  const Tensor narrow = gpu_tensor(1, {2, 64, 80}, RAGGEDMM_BFLOAT16);
  const std::vector<std::tuple<std::function<void(CastArgs&)>, const char*>> cases = {
      {[](auto& args) { args.format = RAGGEDMM_NVFP4; }, "format is nvfp4, expected fp8_128x128 or mxfp8"},
      {[](auto& args) { args.power_of_two_scales = 1; }, "power_of_two_scales is set for mxfp8"},
      {[](auto& args) { args.transposed_scale = nullptr; }, "transposed_scale is NULL"},
      {[](auto& args) { args.transposed = nullptr; }, "transposed_scale is given, expected one only beside"},
      {[](auto& args) { args.transposed_scale = args.scale; }, "transposed_scale has shape [2, 64, 3]"},
      {[&](auto& args) { args.weights = &narrow; }, "expected sides that are multiples of 32"},
  };
  for (const auto& [change, message] : cases) {
    CastArgs args{.struct_size = sizeof args,
                  .weights = &weights,
                  .transposed = &transposed,
                  .scale = &scale,
                  .format = RAGGEDMM_MXFP8,
                  .transposed_scale = &transposed_scale};
    raggedmm_plan plan{sizeof plan};
    ASSERT_EQ(raggedmm_cast_weights_plan(&args, &plan), RAGGEDMM_OK) << raggedmm_last_error();
    change(args);
    EXPECT_EQ(raggedmm_cast_weights_plan(&args, &plan), RAGGEDMM_INVALID_ARGUMENT) << message;
    EXPECT_THAT(raggedmm_last_error(), HasSubstr(message));
  }
}

TEST(Layer, RefusesMalformedGradients) {
  const std::vector<std::tuple<std::function<void(LayerCall&)>, const char*>> cases = {
      {[](auto& call) { call.args.preactivations = nullptr; }, "preactivations is NULL, expected a tensor"},
      {[](auto& call) { call.gradients.out = nullptr; }, "out's gradient is NULL"},
      {[](auto& call) { call.args.router_weights = nullptr; }, "the router weights' gradient is asked for"},
      {[](auto& call) { call.grad_experts.down_bias = &call.x; }, "down_bias's gradient is asked for"},
      {[](auto& call) { call.grad_down.shape[2] = 8; }, "down's gradient has shape [4, 64, 8], expected"},
      {[](auto& call) { call.grad_x.data = call.out.data; }, "overlaps out's gradient"},
  };
  for (const auto& [change, message] : cases) {
    LayerCall call(100, 2, 4, 64, 32);
    change(call);
    EXPECT_EQ(raggedmm_layer_backward(&call.args, &call.gradients), RAGGEDMM_INVALID_ARGUMENT) << message;
    EXPECT_THAT(raggedmm_last_error(), HasSubstr(message));
  }
}

// With an adapter of rank 4 on down, and a buffer in place of down's gradient.
struct TrainingCall : LayerCall {
  Tensor a{}, b{};
  Lora lora{sizeof(Lora), &a, &b, 2};
  Experts buffers{.struct_size = sizeof(Experts), .down = &grad_down};

  TrainingCall() : LayerCall(100, 2, 4, 64, 32) {
    a = gpu_tensor(12, {4, 4, 32});
    b = gpu_tensor(13, {4, 64, 4}, RAGGEDMM_FLOAT32);
    experts.down_lora = &lora;
    pre = gpu_tensor(7, {200, 72});
    args.grad_buffers = &buffers;
    grad_experts.down = nullptr;
  }
};

TEST(Layer, RefusesMalformedAdaptersAndBuffers) {
  const std::vector<std::tuple<std::function<void(TrainingCall&)>, const char*>> cases = {
      {[](auto& call) { call.lora.struct_size = 0; }, "down_lora->struct_size is 0, expected 32"},
      {[](auto& call) { call.lora.b = nullptr; }, "down_lora.b is NULL"},
      {[](auto& call) { call.lora.scale = 1e300; }, "down_lora.scale is 1e+300, expected a finite number"},
      {[](auto& call) { call.a.shape[1] = 0; }, "down_lora.a has a rank of 0, expected 1 to 4096"},
      {[](auto& call) { call.b.shape[2] = 3; }, "down_lora.b has shape [4, 64, 3], expected [4, 64, 4]"},
      {[](auto& call) { call.experts.up_lora = &call.lora; }, "up_lora is given without up"},
      {[](auto& call) { call.grad_experts.gate_up_lora = &call.lora; },
       "gate_up_lora.a's gradient is asked for"},
      {[](auto& call) { call.grad_experts.down_lora = &call.lora; }, "overlaps down_lora."},
      {[](auto& call) { call.pre.shape[1] = 64; }, "preactivations has shape [200, 64], expected [200, 72]"},
      {[](auto& call) { call.pre.strides[0] = 73; }, "expected rows that are aligned to 16 bytes"},
      {[](auto& call) { call.buffers.down = &call.down; }, "grad_buffers.down at"},
      {[](auto& call) { call.buffers.down_bias = &call.x; }, "grad_buffers.down_bias is given, expected"},
      {[](auto& call) { call.grad_down.dtype = RAGGEDMM_FLOAT16; }, "grad_buffers.down has dtype float16"},
      {[](auto& call) { call.grad_experts.down = &call.grad_down; }, "as it is added to a buffer"},
      {[](auto& call) { call.gradients.activations = &call.pre; },
       "activations has shape [200, 72], expected"},
  };
  Plan plan{.struct_size = sizeof plan};
  const TrainingCall good;
  EXPECT_EQ(raggedmm_layer_plan(&good.args, &good.gradients, &plan), RAGGEDMM_OK) << raggedmm_last_error();
  for (const auto& [change, message] : cases) {
    TrainingCall call;
    change(call);
    EXPECT_EQ(raggedmm_layer_backward(&call.args, &call.gradients), RAGGEDMM_INVALID_ARGUMENT) << message;
    EXPECT_THAT(raggedmm_last_error(), HasSubstr(message));
  }
}

TEST(Layer, NamesWeightsThatNeedACopy) {
  LayerCall call(100, 2, 4, 64, 32);
  call.down.data = address(2);
  const Plan plan = plan_layer(call.args);
  EXPECT_EQ(std::tuple(plan.copy_a, plan.copy_b, plan.variant), std::tuple(0, 1, nullptr));
  EXPECT_EQ(raggedmm_moe_experts(&call.args), RAGGEDMM_UNSUPPORTED_LAYOUT);
  EXPECT_THAT(raggedmm_last_error(), HasSubstr("down has address 0x2 and strides [2048, 32, 1], expected"));
}

TEST(Layer, ReachesEveryFusedVariantOfHopper) {
  std::set<std::string> reached;
  for (const int64_t tokens : {1, 512, 8192}) {
    for (const int32_t dtype : {RAGGEDMM_BFLOAT16, RAGGEDMM_FLOAT16}) {
      for (const bool is_transposed : {false, true}) {
        LayerCall call(tokens, 2, 8, 1024, 1024);
        for (Tensor* each :
             {&call.x, &call.out, &call.weights, &call.gate_up, &call.down, &call.pre, &call.grad_x})
          each->dtype = dtype;
        if (is_transposed) {
          call.gate_up = transposed(gpu_tensor(5, {8, 1024, 2048}, static_cast<raggedmm_dtype>(dtype)));
          call.down = transposed(call.down);
        }
        reached.insert(plan_layer(call.args).variant);
        reached.insert(plan_layer(call.args, LayerGradients{.out = &call.out, .x = &call.grad_x}).variant);
      }
    }
  }
  for (const Variant& variant : kVariants)
    EXPECT_EQ(reached.contains(variant.name),
              (variant.abilities.streams || !variant.abilities.fusions.has(Fusion::kNone)) &&
                  variant.abilities.methods.has(pipeline::Method::kPlain) &&
                  variant.abilities.backend == Backend::kSm90)
        << variant.name;
}

TEST(Layer, ItsWorkspaceGrowsInProportionToTheTokens) {
  constexpr size_t kHidden = 2048;
  constexpr size_t kFeatures = 768;
  for (const int64_t tokens : {8192, 81920}) {
    const LayerCall call(tokens, 8, 128, kHidden, kFeatures);
    const size_t pairs = tokens * 8;
    EXPECT_LE(plan_layer(call.args).workspace_bytes, pairs * (2 * (kHidden + kFeatures) + 16));
    EXPECT_LE(plan_layer(call.args, call.gradients).workspace_bytes,
              pairs * (2 * (kHidden + 3 * kFeatures) + 64));
  }
}

Tensor on_cpu(auto& values, std::initializer_list<int64_t> shape) {
  return dense_tensor(values.data(), RAGGEDMM_FLOAT32, shape, RAGGEDMM_CPU);
}

// The workspace has each row's pre-activations, its activations, and an int32 for its place.
TEST(Layer, ComputesNothingForRowsOfNoExpert) {
  constexpr int64_t kRows = 1000;
  constexpr int64_t kFeatures = 8;
  constexpr uint32_t kUntouched = 0x3F80'0001;
  std::vector x(kRows, 1.0F);
  std::vector out(kRows, 1.0F);
  std::vector weights(kFeatures, 2.0F);
  int32_t count = 1;
  const std::array tensors{on_cpu(x, {kRows, 1}), on_cpu(out, {kRows, 1}), on_cpu(weights, {1, kFeatures, 1}),
                           on_cpu(weights, {1, 1, kFeatures}),
                           dense_tensor(&count, RAGGEDMM_INT32, {1}, RAGGEDMM_BY_VALUE)};
  const Experts experts{sizeof(Experts), &tensors[2], nullptr, &tensors[3]};
  LayerArgs args{.x = tensors.data(),
                 .out = &tensors[1],
                 .counts = &tensors[4],
                 .experts = &experts,
                 .activation = RAGGEDMM_RELU2};
  args.workspace_bytes = plan_layer(args).workspace_bytes;
  std::vector workspace(args.workspace_bytes / sizeof(uint32_t), kUntouched);
  args.workspace = workspace.data();

  grouped_mlp(args);
  EXPECT_EQ(std::tuple(out[0], out[1]), std::tuple(kFeatures * 8, 0));
  EXPECT_GE(std::ranges::count(workspace, kUntouched), 2 * (kRows - 1) * kFeatures);
}

// Two experts of one feature, with no gate: expert e gives down[e] * (up[e] * x)^2.
TEST(Layer, WritesGradientsIntoAList) {
  std::array x{1.0F, 2.0F, 3.0F};
  std::array up{2.0F, 1.0F};
  std::array down{1.0F, 10.0F};
  std::array<float, 3> out{};
  std::array<float, 3> pre{};
  std::array<float, 1> first{};
  std::array<float, 1> second{};
  std::array counts{2, 1};
  const std::array tensors{
      on_cpu(x, {3, 1}),       on_cpu(out, {3, 1}),
      on_cpu(pre, {3, 1}),     on_cpu(up, {2, 1, 1}),
      on_cpu(down, {2, 1, 1}), dense_tensor(counts.data(), RAGGEDMM_INT32, {2}, RAGGEDMM_BY_VALUE)};
  const std::array listed{on_cpu(first, {1, 1}), on_cpu(second, {1, 1})};
  const Experts experts{sizeof(Experts), &tensors[3], nullptr, &tensors[4]};
  const Experts wanted{.struct_size = sizeof(Experts), .down = listed.data(), .down_count = 2};
  LayerArgs args{.x = tensors.data(),
                 .out = &tensors[1],
                 .counts = &tensors[5],
                 .experts = &experts,
                 .preactivations = &tensors[2],
                 .activation = RAGGEDMM_RELU2};
  const LayerGradients gradients{.out = tensors.data(), .experts = &wanted};
  std::vector<std::byte> workspace(
      std::max(plan_layer(args).workspace_bytes, plan_layer(args, gradients).workspace_bytes));
  args.workspace = workspace.data();
  args.workspace_bytes = workspace.size();

  grouped_mlp(args);
  EXPECT_THAT(out, ElementsAre(4, 16, 90));
  layer_backward(args, gradients);
  EXPECT_THAT((std::array{first[0], second[0]}), ElementsAre(1 * 4 + 2 * 16, 3 * 9));
}

}  // namespace
}  // namespace raggedmm
