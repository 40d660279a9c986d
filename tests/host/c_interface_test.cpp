// What only a C caller can get wrong. The Python tests cover the rest of the same checks.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <functional>
#include <tuple>
#include <vector>

#include "call.hpp"
#include "raggedmm/raggedmm.hpp"

namespace raggedmm {
namespace {

using testing::HasSubstr;

TEST(CInterface, RefusesMalformedArguments) {
  using Change = std::function<void(Call&, GroupedMmArgs&)>;
  const std::vector<std::tuple<Change, const char*>> cases = {
      {[](auto&, auto& args) { args.struct_size = 0; }, "args->struct_size is 0, expected 128"},
      {[](auto& call, auto&) { call.tuning.struct_size = 8; }, "tuning->struct_size is 8, expected 48"},
      {[](auto&, auto& args) { args.mat_b = nullptr; }, "mat_b is NULL, expected a tensor"},
      {[](auto& call, auto& args) { args.counts = &call.offs; }, "offs and counts are both given"},
      {[](auto& call, auto&) { call.out.data = nullptr; }, "out has address (nil), expected"},
      {[](auto& call, auto&) { call.offs.data = address(6); }, "offs has address 0x6, expected"},
      {[](auto& call, auto&) { call.a.rank = -1; }, "mat_a has -1 dimensions, expected 2 or 3"},
      {[](auto& call, auto&) { call.a.dtype = 99; }, "mat_a has dtype 99, expected a raggedmm_dtype"},
      {[](auto& call, auto&) { call.a.memory = 0; }, "mat_a has memory 0, expected a raggedmm_memory"},
      {[](auto& call, auto&) { call.a.memory = RAGGEDMM_BY_VALUE; },
       "mat_a is on the host, by value, expected"},
      {[](auto& call, auto&) { call.b.device = 1; }, "mat_b is on cuda:1, expected cuda:0, where mat_a is"},
      {[](auto& call, auto&) { call.a.shape[0] = -4; }, "mat_a has shape [-4, 64], expected sizes from 0"},
      {[](auto& call, auto&) { call.a.strides[0] = -64; }, "mat_a has strides [-64, 1], expected"},
      {[](auto& call, auto&) { call.b.strides[0] = INT64_MAX / 2; }, "span under 2^63 bytes"},
      {[](auto& call, auto&) { call.tuning.eviction_b = 4; }, "tuning.eviction_b is 4, expected 0 to 3"},
      {[](auto& call, auto&) { call.tuning.variant = "fast"; },
       "tuning.variant is 'fast', expected sm90_bf16_nt"},
      {[](auto&, auto& args) { args.workspace_bytes = 3; }, "workspace_bytes is 3, expected at least 8"},
      {[](auto&, auto& args) { args.workspace = nullptr; }, "workspace is NULL, expected"},
      {[](auto&, auto& args) { args.workspace = address(4096 + 64); }, "workspace is 0x1040, expected"},
  };
  for (const auto& [change, message] : cases) {
    Call call = Call::forward(4, 100, 32, 64);
    call.tuning.schedule = RAGGEDMM_SCHEDULE_DYNAMIC;
    GroupedMmArgs args = call.args();
    args.workspace = address(4096);
    args.workspace_bytes = 8;
    change(call, args);
    EXPECT_EQ(raggedmm_grouped_mm(&args), RAGGEDMM_INVALID_ARGUMENT) << message;
    EXPECT_THAT(raggedmm_last_error(), HasSubstr(message));
  }
  EXPECT_EQ(raggedmm_grouped_mm(nullptr), RAGGEDMM_INVALID_ARGUMENT);
}

TEST(CInterface, ThePlanAndTheCallAgreeOnLayoutsThatNeedACopy) {
  Call misaligned_b = Call::forward(4, 8, 512, 64);
  misaligned_b.b.data = static_cast<char*>(misaligned_b.b.data) + 2;
  Call split_contiguous_a = Call::forward(4, 8, 512, 64);
  split_contiguous_a.a = transposed(gpu_tensor(1, {64, 8}));
  const Call split_contiguous_b{gpu_tensor(1, {4, 16, 64}), gpu_tensor(2, {64, 8}), gpu_tensor(3, {16, 8}),
                                misaligned_b.offs};
  const std::vector<std::tuple<Call, int, int, const char*>> cases = {
      {Call::forward(4, 8, 512, 1025), 1, 1,
       "mat_a has address 0x10000000000 and strides [1025, 1], expected"},
      {misaligned_b, 0, 1, "mat_b has address 0x20000000002 and strides [32768, 1, 64], expected"},
      {split_contiguous_a, 1, 0, "mat_a has address"},
      {split_contiguous_b, 0, 1, "mat_b has address"}};
  for (const auto& [call, copy_a, copy_b, message] : cases) {
    const GroupedMmArgs args = call.args();
    const Plan plan = plan_grouped_mm(args);
    EXPECT_EQ(std::tuple(plan.copy_a, plan.copy_b), std::tuple(copy_a, copy_b));
    EXPECT_EQ(plan.variant, nullptr);
    EXPECT_EQ(raggedmm_grouped_mm(&args), RAGGEDMM_UNSUPPORTED_LAYOUT);
    EXPECT_THAT(raggedmm_last_error(), HasSubstr(message));
  }
}

TEST(CInterface, NamesTheMatrixOfAListThatNeedsACopy) {
  const std::array mats_a = {gpu_tensor(1, {8, 16}), gpu_tensor(2, {8, 16})};
  const std::array mats_b = {gpu_tensor(3, {16, 24}), transposed(gpu_tensor(4, {24, 16}))};
  const std::array outs = {gpu_tensor(5, {8, 24}), gpu_tensor(6, {8, 24})};
  const GroupedMmListArgs args{
      .count = 2, .mats_a = mats_a.data(), .mats_b = mats_b.data(), .outs = outs.data()};
  EXPECT_EQ(plan_grouped_mm_list(args).copy_b, 1);
  EXPECT_THAT([&] { grouped_mm_list(args); },
              testing::ThrowsMessage<Error>(HasSubstr("mats_b[1] has address")));
}

TEST(CInterface, RefusesAListWithOverlappingOutputsOrABadWorkspace) {
  const std::array operands = {gpu_tensor(1, {8, 8}), gpu_tensor(1, {8, 8}), gpu_tensor(2, {8, 8})};
  std::array outs = {gpu_tensor(3, {8, 8}), gpu_tensor(4, {8, 8}), gpu_tensor(5, {8, 8})};
  GroupedMmListArgs args{
      .count = 3, .mats_a = operands.data(), .mats_b = operands.data(), .outs = outs.data()};
  const auto expect_refusal = [&](const char* message) {
    EXPECT_THAT([&] { grouped_mm_list(args); }, testing::ThrowsMessage<Error>(HasSubstr(message)));
  };
  args.workspace = address(4096);
  args.workspace_bytes = plan_grouped_mm_list(args).workspace_bytes - 1;
  expect_refusal("workspace_bytes is");
  args.workspace_bytes += 1;
  for (const uintptr_t offset : {16, 32, 64}) {
    args.workspace = address(4096 + offset);
    expect_refusal("is a multiple of 128");
  }
  outs[2].data = static_cast<char*>(outs[0].data) + 126;
  expect_refusal("outs[0] at 0x30000000000 overlaps outs[2]");
  outs[2] = operands[2];
  expect_refusal("outs[2] at 0x20000000000 overlaps mats_a[2]");
}

TEST(CInterface, AGpuCallNeverFallsBackToTheCpu) {
  Call call = Call::forward(4, 100, 32, 64);
  call.a.device = call.b.device = call.out.device = call.offs.device = 200;
  const GroupedMmArgs args = call.args();
  EXPECT_EQ(raggedmm_grouped_mm(&args), RAGGEDMM_UNSUPPORTED_DEVICE);
  EXPECT_NO_THROW(raise_device_errors());
}

TEST(CInterface, ListsItsVariants) {
  for (int32_t i = 0; i < raggedmm_variant_count(); ++i) EXPECT_NE(raggedmm_variant_name(i), nullptr);
  EXPECT_EQ(raggedmm_variant_name(-1), nullptr);
  EXPECT_EQ(raggedmm_variant_name(raggedmm_variant_count()), nullptr);
  EXPECT_STREQ(raggedmm_version(), RAGGEDMM_VERSION);
}

int asked = 0;

TEST(CInterface, AnInterruptCheckEndsACallOnTheCpu) {
  constexpr int64_t kSide = 1 << 14;  // hours of work
  float one = 1;
  std::vector<float> results(kSide);
  const Tensor a{&one, RAGGEDMM_FLOAT32, RAGGEDMM_CPU, 0, 3, {1, kSide, kSide << 12}, {RAGGEDMM_BROADCAST}};
  const Tensor b{&one, RAGGEDMM_FLOAT32, RAGGEDMM_CPU, 0, 3, {1, kSide << 12, 1}, {RAGGEDMM_BROADCAST}};
  const Tensor out = dense_tensor(results.data(), RAGGEDMM_FLOAT32, {1, kSide, 1}, RAGGEDMM_CPU);
  const GroupedMmArgs args{sizeof args, &a, &b, &out};
  EXPECT_EQ(raggedmm_set_interrupt_check([]() -> int32_t { return ++asked == 2 ? 1 : 0; }), nullptr);
  EXPECT_EQ(raggedmm_grouped_mm(&args), RAGGEDMM_INTERRUPTED);
  EXPECT_EQ(asked, 2);
  EXPECT_NE(raggedmm_set_interrupt_check(nullptr), nullptr);
}

TEST(CppInterface, MultipliesOnTheCpuAndThrowsOnFailure) {
  std::array<float, 6> x = {1, 2, 3, 4, 5, 6};
  std::array<float, 4> w = {1, 1, 10, 100};
  std::array<float, 3> y = {-1, -1, -1};
  std::array<int64_t, 2> counts = {1, 1};
  const Tensor a = dense_tensor(x.data(), RAGGEDMM_FLOAT32, {3, 2}, RAGGEDMM_CPU);
  const Tensor b = dense_tensor(w.data(), RAGGEDMM_FLOAT32, {2, 2, 1}, RAGGEDMM_CPU);
  const Tensor out = dense_tensor(y.data(), RAGGEDMM_FLOAT32, {3, 1}, RAGGEDMM_CPU);
  const Tensor sizes = dense_tensor(counts.data(), RAGGEDMM_INT64, {2}, RAGGEDMM_BY_VALUE);
  grouped_mm({.mat_a = &a, .mat_b = &b, .out = &out, .counts = &sizes});
  EXPECT_THAT(y, testing::ElementsAre(3, 430, 0));
  EXPECT_THAT([&] { grouped_mm({.mat_a = &a, .mat_b = &b, .out = &a, .counts = &sizes}); },
              testing::ThrowsMessage<Error>(HasSubstr("out has shape [3, 2], expected [3, 1]")));
}

}  // namespace
}  // namespace raggedmm
