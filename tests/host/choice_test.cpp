#include "plan/choice.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "call.hpp"
#include "core/request.hpp"
#include "kernels/gemm/variants.hpp"
#include "plan/operands.hpp"
#include "plan/target.hpp"
#include "request.hpp"

namespace raggedmm::plan {
namespace {

using pipeline::StorePath;

Choice choice_for(const Call& call, Backend backend = Backend::kSm90) {
  Request request = request_of(call.args());
  request.backend = backend;
  return choose(request);
}

std::string variant_for(const Call& call) { return kVariants.at(choice_for(call).variant).name; }

TEST(Choice, FollowsTheSizes) {
  const Call decode = Call::forward(128, 128, 2048, 768);
  const Call train = Call::forward(128, 65536, 2048, 768);
  EXPECT_EQ(variant_for(decode), "sm90_bf16_nt_single");
  EXPECT_EQ(variant_for(train), "sm90_bf16_nt_pair");
  EXPECT_EQ(variant_for(Call::forward(128, 65536, 128, 768)), "sm90_bf16_nt_single");
  EXPECT_EQ(variant_for(Call::weight_gradient(128, 65536, 2048, 768)), "sm90_bf16_wgrad_pair");
  EXPECT_EQ(choice_for(decode).workspace_bytes(), 0);
  EXPECT_EQ(choice_for(train).workspace_bytes(), 8);
  EXPECT_EQ(choice_for(decode).right.policy, CachePolicy::kEvictFirst);
  EXPECT_EQ(choice_for(train).right.policy, CachePolicy::kEvictNormal);
}

TEST(Choice, SmallGroupsStreamIfTheyCanStartEarly) {
  for (const auto& [rows, name] :
       {std::pair(768, "sm90_bf16_streaming"), std::pair(769, "sm90_bf16_nt_single")}) {
    const Call call = Call::forward(128, rows, 2048, 768);
    Request request = request_of(call.args());
    request.backend = Backend::kSm90;
    request.starts_early = true;
    EXPECT_STREQ(kVariants.at(choose(request).variant).name, name);
  }
}

TEST(Choice, ReachesEveryVariantAndNeverExceedsACapOnSms) {
  const Tensor slabs = gpu_tensor(1, {4, 512, 512});
  const Tensor weights = gpu_tensor(2, {4, 512, 512});
  std::vector<Call> calls = {Call::weight_gradient(4, 512, 512, 512)};
  for (const Tensor& a : {slabs, transposed(slabs)}) {
    for (const Tensor& b : {weights, transposed(weights)})
      calls.push_back({a, b, gpu_tensor(3, {4, 512, 512})});
  }
  std::set<std::string> reached;
  for (Call call : calls) {
    for (const int32_t dtype : {RAGGEDMM_BFLOAT16, RAGGEDMM_FLOAT16, RAGGEDMM_FLOAT32}) {
      for (const int32_t max_sms : {1, 2, 7}) {
        call.a.dtype = call.b.dtype = call.out.dtype = dtype;
        call.tuning.max_sms = max_sms;
        for (const Backend backend : {Backend::kSm90, Backend::kSm100}) {
          const Choice choice = choice_for(call, backend);
          const Variant& variant = kVariants.at(choice.variant);
          const int cluster = variant.geometry.cluster_size;
          EXPECT_EQ(grid_size(choice, 132), max_sms / cluster * cluster);
          reached.insert(variant.name);
        }
      }
    }
  }
  EXPECT_EQ(reached.size(), std::ranges::count_if(kVariants, [](const Variant& each) {
              if (each.is_portable()) return each.portable.is_fp32();
              return !each.abilities.streams && each.geometry.fusion == Fusion::kNone &&
                     each.geometry.method == pipeline::Method::kPlain;
            }));
}

TEST(Choice, GivesEachCacheHintToItsOwnOperandWhenTheProblemIsTransposed) {
  Call call = Call::forward(4, 512, 256, 64);
  call.tuning.l2_promotion_a = RAGGEDMM_L2_PROMOTION_NONE;
  call.tuning.l2_promotion_b = RAGGEDMM_L2_PROMOTION_256;
  call.tuning.eviction_a = RAGGEDMM_EVICT_LAST;
  EXPECT_EQ(choice_for(call).left.l2_promotion_bytes, 0);
  EXPECT_EQ(choice_for(call).right.l2_promotion_bytes, 256);
  EXPECT_EQ(choice_for(call).left.policy, CachePolicy::kEvictLast);

  const Call mirrored{transposed(call.b), transposed(call.a), transposed(call.out), call.offs, call.tuning};
  EXPECT_EQ(choice_for(mirrored).left.l2_promotion_bytes, 256);
  EXPECT_EQ(choice_for(mirrored).right.policy, CachePolicy::kEvictLast);
  EXPECT_EQ(choice_for(mirrored).store_path, StorePath::k16Bit);
}

TEST(Choice, FetchesWeightsWidelyOnlyOnAnH100AndIfOneTileReadsThem) {
  const auto promotion = [](const Call& call, int32_t memory_bus_bits, Format weights = Format::kNone) {
    Request request = request_of(call.args());
    request.problem.right_format = weights;
    set_target(request, Target{Backend::kSm90, memory_bus_bits});
    return choose(request).right.l2_promotion_bytes;
  };
  const Call decode = Call::forward(8, 128, 2048, 1024);
  const Call one_tile = Call::forward(8, 1024, 2048, 1024);
  EXPECT_EQ(promotion(decode, 5120), 256);
  EXPECT_EQ(promotion(decode, 6144), 128);
  EXPECT_EQ(promotion(one_tile, 5120), 256);
  EXPECT_EQ(promotion(Call::forward(8, 4096, 2048, 1024), 5120), 128);
  EXPECT_EQ(promotion(Call::weight_gradient(8, 128, 128, 128), 5120), 128);
  EXPECT_EQ(promotion(decode, 5120, Format::kMxFp4), 256);
  EXPECT_EQ(promotion(one_tile, 5120, Format::kMxFp4), 128);
}

TEST(Choice, StoresByTmaWhereverItCan) {
  Call call = Call::weight_gradient(4, 512, 256, 64);
  // With whether the old values are loaded.
  const auto path = [&](bool accumulate) {
    GroupedMmArgs args = call.args();
    args.accumulate = accumulate ? 1 : 0;
    const auto choice = choose(request_of(args));
    return std::pair(choice.store_path, choice.loads_old_output);
  };
  EXPECT_EQ(path(false), std::pair(StorePath::k16Bit, false));
  EXPECT_EQ(path(true), std::pair(StorePath::k16Bit, true));
  const auto wide = transposed(gpu_tensor(3, {4, 64, 256}, RAGGEDMM_FLOAT32));
  call.out = wide;
  EXPECT_EQ(path(false), std::pair(StorePath::kFp32, false));
  EXPECT_EQ(path(true), std::pair(StorePath::kFp32, true));
  call = Call::weight_gradient(4, 4096, 256, 64);
  call.out = wide;
  EXPECT_EQ(path(true), std::pair(StorePath::kFp32Add, false));
  call.out.data = static_cast<char*>(call.out.data) + 4;
  EXPECT_EQ(path(false), std::pair(StorePath::kScatter, false));
  EXPECT_EQ(path(true), std::pair(StorePath::kScatter, false));
}

TEST(Choice, StoresContiguousColumnsWithoutScattering) {
  Call call = Call::forward(4, 4096, 256, 64);
  call.out = transposed(gpu_tensor(3, {256, 4096}));
  GroupedMmArgs args = call.args();
  EXPECT_EQ(choose(request_of(args)).store_path, StorePath::kColumns);
  args.accumulate = 1;
  EXPECT_EQ(choose(request_of(args)).store_path, StorePath::kScatter);
}

TEST(Choice, GivesANarrowProductEnoughTiles) {
  const auto tile_rows = [](int64_t rows, int64_t columns) {
    return choose(request_of(Call::forward(8, rows, columns, 4096).args())).tile_shape.max_rows;
  };
  EXPECT_EQ(tile_rows(2048, 16), 32);
  EXPECT_EQ(tile_rows(16384, 16), 160);
  EXPECT_EQ(tile_rows(65536, 16), 256);
  EXPECT_EQ(tile_rows(2048, 128), 256);
}

TEST(Operands, TheClippedMapAddressesEachRowAndStopsAtTheLast) {
  const TensorMapSpec spec = out_map_spec(request_of(Call::forward(4, 500, 72, 64).args()).problem, 32);
  ASSERT_NO_THROW(require_encodable(spec));
  const uint64_t first_row = 493;
  const uint64_t rows = 7;
  for (uint64_t i = 0; i < 32; ++i) {
    const uint64_t clipped = pipeline::kClipExtent - rows + i;
    EXPECT_EQ(clipped < spec.extents[1], i < rows);
    EXPECT_EQ(clipped * spec.strides[0] + (first_row + rows) * spec.strides[1] +
                  pipeline::kClipExtent * spec.strides[2],
              (first_row + i) * 72 * 2);
  }
  EXPECT_LT(first_row + rows, spec.extents[2]);
}

}  // namespace
}  // namespace raggedmm::plan
