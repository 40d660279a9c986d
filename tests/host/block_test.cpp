// The C interface of the router and the whole block, and the workspace that covers every smaller batch.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <functional>
#include <tuple>
#include <vector>

#include "call.hpp"
#include "raggedmm/raggedmm.hpp"

namespace raggedmm {
namespace {

using testing::ElementsAre;
using testing::FloatEq;
using testing::HasSubstr;

TEST(Block, RefusesMalformedArguments) {
  const std::vector<std::tuple<std::function<void(BlockCall&)>, const char*>> cases = {
      {[](auto& call) { call.args.route = nullptr; }, "route is NULL, expected a struct"},
      {[](auto& call) { call.route.struct_size = 8; }, "route->struct_size is 8, expected 136"},
      {[](auto& call) { call.args.topk_ids = &call.ids; },
       "route is given with ids, sizes or router weights"},
      {[](auto& call) { call.route.router = nullptr; }, "router is NULL, expected a tensor"},
      {[](auto& call) { call.route.top_k = 0; }, "top_k is 0, expected 1 to 8"},
      {[](auto& call) { call.route.score = 3; }, "score is 3, expected 0 to 2"},
      {[](auto& call) { call.route.groups = -2; }, "groups is -2, expected a divisor of the 8 experts"},
      {[](auto& call) { call.route.group_rank = -1; }, "group_rank is -1, expected a positive number"},
      {[](auto& call) { call.route.scale = 1e300; }, "scale is 1e+300, expected a finite number"},
      {[](auto& call) { call.route.logits_dtype = RAGGEDMM_INT32; }, "logits_dtype is 4, expected"},
      {[](auto& call) { call.ids.strides[0] = 3; }, "ids has strides [3, 1], expected those of a dense"},
      {[](auto& call) { call.ids.data = call.router.data; }, "overlaps router"},
      {[](auto& call) { call.shared_down.shape[0] = call.shared_gate_up.shape[0] = 2; },
       "shared has 2 experts"},
      {[](auto& call) { call.shared.down = nullptr; }, "shared down is NULL"},
      {[](auto& call) { call.args.shared_output = &call.x; }, "shared and shared_output are both given"},
      {[](auto& call) { call.args.capacity = -1; }, "capacity is -1, expected 0 to"},
      {[](auto& call) { call.args.workspace_bytes = 3; }, "workspace_bytes is 3, expected at least"},
  };
  for (const auto& [change, message] : cases) {
    BlockCall call(100, 2, 8, 64, 32);
    change(call);
    EXPECT_EQ(raggedmm_moe_block(&call.args), RAGGEDMM_INVALID_ARGUMENT) << message;
    EXPECT_THAT(raggedmm_last_error(), HasSubstr(message));
  }
}

TEST(Block, OneWorkspaceCoversEverySmallerBatch) {
  size_t most = 0;
  for (int64_t tokens = 0; tokens <= 80; ++tokens) {
    const BlockCall call(tokens, 2, 8, 64, 32);
    most = std::max(most, plan_layer(call.args).workspace_bytes);
    EXPECT_EQ(layer_workspace_bytes(call.args), most);
  }
}

TEST(Route, ChoosesAndDifferentiatesOnTheCpu) {
  std::array logits{0.0F, 0.0F, -1.0F, 0.0F};
  std::array grad{1.0F, 0.0F};
  std::array<int32_t, 2> ids{};
  std::array<float, 2> weights{};
  std::array<float, 4> grad_logits{};
  const auto row = [](auto& values, raggedmm_dtype dtype) {
    return dense_tensor(values.data(), dtype, {1, std::ssize(values)}, RAGGEDMM_CPU);
  };
  const std::array tensors{row(logits, RAGGEDMM_FLOAT32), row(ids, RAGGEDMM_INT32),
                           row(weights, RAGGEDMM_FLOAT32)};
  const RouteArgs args{.logits = tensors.data(),
                       .ids = &tensors[1],
                       .weights = &tensors[2],
                       .top_k = 2,
                       .normalizes = 1,
                       .scale = 4};
  EXPECT_EQ(plan_route(args).workspace_bytes, 0);
  route(args);
  EXPECT_THAT(ids, ElementsAre(0, 1));
  EXPECT_THAT(weights, ElementsAre(2, 2));
  route_backward(args, row(grad, RAGGEDMM_FLOAT32), row(grad_logits, RAGGEDMM_FLOAT32));
  EXPECT_THAT((std::array{grad_logits[0], grad_logits[1]}), ElementsAre(FloatEq(1), FloatEq(-1)));
}

}  // namespace
}  // namespace raggedmm
