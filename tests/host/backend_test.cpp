#include "plan/target.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "call.hpp"
#include "core/failure.hpp"
#include "kernels/gemm/variants.hpp"
#include "plan/choice.hpp"
#include "request.hpp"

namespace raggedmm::plan {
namespace {

using testing::HasSubstr;

std::string refusal_of(const Gpu& gpu, const Settings& settings) {
  try {
    return name_of(backend_for(gpu, settings));
  } catch (const Failure& failure) {
    return failure.what();
  }
}

Choice portable_choice(const Call& call) {
  Request request = request_of(call.args());
  set_target(request, Target{Backend::kPortable});
  return choose(request);
}

std::string portable_variant(const Call& call) { return kVariants.at(portable_choice(call).variant).name; }

TEST(Backend, IsPortableOnAllButHopper) {
  EXPECT_EQ(backend_for({0, "H100", 9, 0}, {}), Backend::kSm90);
  EXPECT_EQ(backend_for({0, "H100", 9, 0}, {""}), Backend::kSm90);
  EXPECT_EQ(backend_for({0, "H100", 9, 0}, {"portable"}), Backend::kPortable);
  for (const Gpu& gpu : {Gpu{0, "A100", 8, 0}, {0, "L40S", 8, 9}, {0, "B200", 10, 0}, {0, "RTX 5090", 12, 0}})
    EXPECT_EQ(backend_for(gpu, {}), Backend::kPortable) << gpu.name;
}

TEST(Backend, NamesAnOldGpuAndAnUnknownSetting) {
  EXPECT_THAT(refusal_of({1, "Tesla T4", 7, 5}, {}),
              HasSubstr("cuda:1 is Tesla T4, of compute capability 7.5, expected 8.0"));
  EXPECT_THAT(refusal_of({0, "H100", 9, 0}, {"sm90"}), HasSubstr("RAGGEDMM_BACKEND is 'sm90'"));
}

TEST(Backend, GivesBlackwellItsKernelsOnlyIfAskedAndOtherwiseSaysHow) {
  for (const Gpu& gpu : {Gpu{0, "B200", 10, 0}, {0, "B300", 10, 3}}) {
    EXPECT_EQ(backend_for(gpu, {.sm100 = "1"}), Backend::kSm100);
    EXPECT_EQ(backend_for(gpu, {.sm100 = "0"}), Backend::kPortable);
    EXPECT_EQ(backend_for(gpu, {"portable", "1"}), Backend::kPortable);
    EXPECT_THAT(notice_for(gpu, {}), HasSubstr("`raggedmm check` tests them, and RAGGEDMM_SM100=1"));
    for (const Settings& settings : {Settings{"portable"}, {.sm100 = "0"}, {.sm100 = "1"}})
      EXPECT_EQ(notice_for(gpu, settings), nullptr);
  }
  EXPECT_EQ(backend_for({0, "H100", 9, 0}, {.sm100 = "1"}), Backend::kSm90);
  EXPECT_EQ(backend_for({0, "RTX 5090", 12, 0}, {.sm100 = "1"}), Backend::kPortable);
  EXPECT_EQ(notice_for({0, "RTX 5090", 12, 0}, {}), nullptr);
  EXPECT_THAT(refusal_of({0, "B200", 10, 0}, {.sm100 = "yes"}), HasSubstr("RAGGEDMM_SM100 is 'yes'"));
}

TEST(Backend, ChoosesPortableKernelsBySizeAndNeedsNoCounter) {
  EXPECT_EQ(portable_variant(Call::forward(128, 128, 2048, 768)), "portable_bf16_short");
  EXPECT_EQ(portable_variant(Call::forward(128, 65536, 2048, 768)), "portable_bf16_tall");
  EXPECT_EQ(portable_variant(Call::weight_gradient(128, 128, 2048, 768)), "portable_bf16_tall");
  EXPECT_EQ(portable_choice(Call::forward(128, 65536, 2048, 768)).workspace_bytes(), 0);
}

TEST(Backend, NeverForcesAHopperKernelOnAnotherGpu) {
  Call call = Call::forward(4, 512, 256, 64);
  call.tuning.variant = "sm90_bf16_nt_pair";
  EXPECT_THAT(
      [&] { portable_choice(call); },
      testing::ThrowsMessage<Failure>(HasSubstr("expected portable_bf16_short or portable_bf16_tall")));
}

}  // namespace
}  // namespace raggedmm::plan
