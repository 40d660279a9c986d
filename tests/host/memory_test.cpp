// Where a call's tensors lie: their strides, memory that they do not have yet, and the workspace among them.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <tuple>

#include "call.hpp"

namespace raggedmm {
namespace {

using testing::HasSubstr;

TEST(Strides, LeftAtZeroAreRefused) {
  for (const auto member : {&LayerCall::x, &LayerCall::ids, &LayerCall::weights, &LayerCall::down}) {
    LayerCall call(100, 2, 4, 64, 32);
    std::ranges::fill((call.*member).strides, 0);
    EXPECT_EQ(raggedmm_moe_experts(&call.args), RAGGEDMM_INVALID_ARGUMENT);
    EXPECT_THAT(raggedmm_last_error(), HasSubstr("and strides that are all zero, expected"));
  }
}

TEST(Strides, OfZeroRepeatAnElementIfTheySaySo) {
  std::array<float, 3> x = {2, 9, 9};
  std::array<float, 4> w = {1, 10, 100, 1000};
  std::array<float, 2> y{};
  int32_t count = 1;
  Tensor a = dense_tensor(x.data(), RAGGEDMM_FLOAT32, {2, 2}, RAGGEDMM_CPU);
  const Tensor b = dense_tensor(w.data(), RAGGEDMM_FLOAT32, {2, 2, 1}, RAGGEDMM_CPU);
  const Tensor out = dense_tensor(y.data(), RAGGEDMM_FLOAT32, {2, 1}, RAGGEDMM_CPU);
  const Tensor counts{&count, RAGGEDMM_INT32, RAGGEDMM_CPU, 0, 1, {2}, {RAGGEDMM_BROADCAST}};
  a.strides[0] = a.strides[1] = RAGGEDMM_BROADCAST;
  grouped_mm({.mat_a = &a, .mat_b = &b, .out = &out, .counts = &counts});
  EXPECT_THAT(y, testing::ElementsAre(22, 2200));
  a.strides[0] = 0;  // beside another stride, a plain zero is meant too
  a.strides[1] = 1;
  grouped_mm({.mat_a = &a, .mat_b = &b, .out = &out, .counts = &counts});
  EXPECT_THAT(y, testing::ElementsAre(92, 9200));
}

TEST(Workspace, MayNotHoldATensorOfTheLayer) {
  for (const auto member :
       {&LayerCall::x, &LayerCall::out, &LayerCall::ids, &LayerCall::down, &LayerCall::pre}) {
    LayerCall call(100, 2, 4, 64, 32);
    const size_t bytes = plan_layer(call.args).workspace_bytes;
    (call.*member).data = static_cast<char*>(call.args.workspace) + bytes - 16;
    EXPECT_EQ(raggedmm_moe_experts(&call.args), RAGGEDMM_INVALID_ARGUMENT);
    EXPECT_THAT(raggedmm_last_error(), HasSubstr("bytes of workspace at 0x1000, expected separate memory"));
  }
}

TEST(Workspace, MayNotStartInsideATensorOfAProduct) {
  Call call = Call::forward(4, 100, 32, 64);
  call.tuning.schedule = RAGGEDMM_SCHEDULE_DYNAMIC;
  GroupedMmArgs args = call.args();
  args.workspace = static_cast<char*>(call.out.data) + 128;
  args.workspace_bytes = 8;
  EXPECT_EQ(raggedmm_grouped_mm(&args), RAGGEDMM_INVALID_ARGUMENT);
  EXPECT_THAT(raggedmm_last_error(), HasSubstr("out at 0x30000000000 overlaps the 8 bytes of workspace"));
}

TEST(Workspace, MayHoldTensorsPastWhatTheCallNeeds) {
  std::array<float, 1024> arena{};
  std::array values{3.0F, 2.0F};
  int32_t count = 1;
  const Tensor x = dense_tensor(values.data(), RAGGEDMM_FLOAT32, {1, 1}, RAGGEDMM_CPU);
  const Tensor weights = dense_tensor(&values[1], RAGGEDMM_FLOAT32, {1, 1, 1}, RAGGEDMM_CPU);
  const Tensor out = dense_tensor(&arena.back(), RAGGEDMM_FLOAT32, {1, 1}, RAGGEDMM_CPU);
  const Tensor counts = dense_tensor(&count, RAGGEDMM_INT32, {1}, RAGGEDMM_CPU);
  const Experts experts{sizeof(Experts), &weights, nullptr, &weights};
  grouped_mlp({.x = &x,
               .out = &out,
               .counts = &counts,
               .experts = &experts,
               .activation = RAGGEDMM_RELU2,
               .workspace = arena.data(),
               .workspace_bytes = sizeof arena});
  EXPECT_EQ(arena.back(), 72);
}

auto facts_of(const Plan& plan) {
  return std::tuple(plan.workspace_bytes, plan.variant, plan.copy_a, plan.copy_b);
}

TEST(Plan, OfALayerIsTheSameBeforeItsTensorsHaveMemory) {
  for (const int64_t tokens : {1, 16, 8192}) {
    for (const int32_t memory : {RAGGEDMM_CUDA, RAGGEDMM_CPU}) {
      LayerCall call(tokens, 2, 8, 1024, 512);
      const std::array all{&call.x,        &call.out, &call.ids,    &call.weights,      &call.gate_up,
                           &call.down,     &call.pre, &call.grad_x, &call.grad_weights, &call.grad_gate_up,
                           &call.grad_down};
      const auto plans = [&] {
        return std::tuple(facts_of(plan_layer(call.args)), facts_of(plan_layer(call.args, call.gradients)));
      };
      for (Tensor* each : all) each->memory = memory;
      const auto expected = plans();
      for (Tensor* each : all) each->data = nullptr;
      EXPECT_EQ(plans(), expected);
      EXPECT_EQ(raggedmm_moe_experts(&call.args), RAGGEDMM_INVALID_ARGUMENT);
      EXPECT_THAT(raggedmm_last_error(), HasSubstr("x has address (nil), expected"));
    }
  }
}

TEST(Plan, OfAProductIsTheSameBeforeItsTensorsHaveMemory) {
  for (const raggedmm_format format : {RAGGEDMM_FP8_128X128, RAGGEDMM_MXFP4}) {
    QuantizedCall call(4096, format);
    const auto expected = facts_of(plan_grouped_mm(call.all));
    for (Tensor* each : {&call.a, &call.b, &call.out, &call.offs, &call.scale_a, &call.scale_b})
      each->data = nullptr;
    EXPECT_EQ(facts_of(plan_grouped_mm(call.all)), expected);
    call.offs.memory = RAGGEDMM_BY_VALUE;  // which a plan otherwise reads
    EXPECT_NO_THROW(plan_grouped_mm(call.all));
  }
}

}  // namespace
}  // namespace raggedmm
