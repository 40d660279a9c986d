// A caller built with an older header passes shorter structs. What follows them in memory is not read.
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>

#include "call.hpp"
#include "validate/sized_structs.hpp"

namespace raggedmm {

namespace {

// A struct as it might be after two more releases.
struct Grown {
  size_t struct_size;
  int64_t first, second, third;
};

}  // namespace

template <>
struct Released<Grown> : SizeList<16, 24, 32> {};

namespace {

template <class Struct>
void shorten(Struct& whole, size_t size) {
  whole.struct_size = size;
  std::memset(reinterpret_cast<char*>(&whole) + size, 0xFF, sizeof whole - size);
}

TEST(OlderCaller, HasOnlyItsOwnFieldsReadAndWritten) {
  for (const size_t size : {16, 24, 32}) {
    Grown theirs{size, 1, 2, 3};
    const Grown read = read_struct("grown", &theirs);
    EXPECT_EQ(std::tuple(read.first, read.second, read.third),
              std::tuple(1, size > 16 ? 2 : 0, size > 24 ? 3 : 0));
    write_struct("grown", &theirs, {0, 4, 5, 6});
    EXPECT_EQ(std::tuple(theirs.struct_size, theirs.first, theirs.second, theirs.third),
              std::tuple(size, 4, size > 16 ? 5 : 2, size > 24 ? 6 : 3));
  }
}

TEST(OlderCaller, OfNoReleaseIsRefused) {
  for (const size_t size : {0, 8, 20, 40}) {
    const Grown theirs{size};
    EXPECT_THROW(read_struct("grown", &theirs), Failure);
  }
}

TEST(OlderCaller, MultipliesWithoutTheFieldsForScales) {
  const Call call = Call::forward(128, 65536, 2048, 768);
  GroupedMmArgs args = call.args();
  const raggedmm_plan expected = plan_grouped_mm(args);
  shorten(args, offsetof(GroupedMmArgs, scales_a));
  raggedmm_plan plan{.struct_size = sizeof plan};
  ASSERT_EQ(raggedmm_grouped_mm_plan(&args, &plan), RAGGEDMM_OK) << raggedmm_last_error();
  EXPECT_STREQ(plan.variant, expected.variant);
  EXPECT_EQ(plan.workspace_bytes, expected.workspace_bytes);
}

TEST(OlderCaller, RunsTheLayerWithoutTheFieldsForQuantizing) {
  LayerCall call(300, 2, 8, 256, 128);
  const auto workspace_bytes = [&] {
    raggedmm_plan plan{.struct_size = sizeof plan};
    EXPECT_EQ(raggedmm_layer_plan(&call.args, &call.gradients, &plan), RAGGEDMM_OK) << raggedmm_last_error();
    return plan.workspace_bytes;
  };
  const size_t expected = workspace_bytes();
  shorten(call.args, offsetof(LayerArgs, activation_format));
  shorten(call.experts, offsetof(Experts, gate_up_scales));
  shorten(call.grad_experts, offsetof(Experts, gate_up_scales));
  EXPECT_EQ(workspace_bytes(), expected);
}

}  // namespace
}  // namespace raggedmm
