#include "core/tensor_map.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "backends/gpu/tensor_map_cache.hpp"
#include "call.hpp"
#include "core/failure.hpp"

namespace raggedmm {
namespace {

using gpu::TensorMapCache;
using Change = std::function<void(TensorMapSpec&)>;

TensorMapSpec good_spec(uintptr_t number = 1) {
  return {.base = address(number * 256),
          .bytes_spanned = 1 << 20,
          .extents = {64, 64, 2, 2, 2},
          .strides = {128, 8192, 16384, 32768},
          .box = {64, 32, 1, 1, 1},
          .rank = 5,
          .swizzle_bytes = 128};
}

TensorMapSpec changed(const Change& change) {
  TensorMapSpec spec = good_spec();
  change(spec);
  return spec;
}

std::atomic<uint64_t> encodings = 0;

// Marks a map with the number of its encoding, and with its address.
TensorMap encode_for_test(const TensorMapSpec& spec) {
  require_encodable(spec);
  return {{++encodings, reinterpret_cast<uintptr_t>(spec.base)}};
}

TEST(TensorMapLimits, AcceptsTheExtremes) {
  EXPECT_NO_THROW(require_encodable(changed([](auto& spec) {
    spec.extents[1] = uint64_t{1} << 32;
    spec.strides[3] = (uint64_t{1} << 40) - 16;
    spec.box[1] = 256;
  })));
}

TEST(TensorMapLimits, NamesEachBrokenOne) {
  const std::vector<std::pair<Change, const char*>> cases = {
      {[](auto& spec) { spec.rank = 0; }, "rank is 0"},
      {[](auto& spec) { spec.rank = 6; }, "rank is 6"},
      {[](auto& spec) { spec.base = nullptr; }, "address is 0"},
      {[](auto& spec) { spec.base = address(264); }, "address is 264"},
      {[](auto& spec) { spec.extents[4] = 0; }, "extent is 0"},
      {[](auto& spec) { spec.extents[0] = (uint64_t{1} << 32) + 1; }, "extent is 4294967297"},
      {[](auto& spec) { spec.strides[0] = 0; }, "stride is 0"},
      {[](auto& spec) { spec.strides[3] = 136; }, "stride is 136"},
      {[](auto& spec) { spec.strides[1] = uint64_t{1} << 40; }, "stride is 1099511627776"},
      {[](auto& spec) { spec.box[2] = 0; }, "box side is 0"},
      {[](auto& spec) { spec.box[1] = 257; }, "box side is 257"},
      {[](auto& spec) { spec.box[0] = 12; }, "inner box side is 24"},
      {[](auto& spec) { spec.box[0] = 72; }, "inner box side is 144"},
      {[](auto& spec) { spec.swizzle_bytes = 16; }, "swizzle is 16"},
      {[](auto& spec) { spec.l2_promotion_bytes = 32; }, "L2 promotion is 32"},
  };
  for (const auto& each : cases) {
    EXPECT_THAT([&] { require_encodable(changed(each.first)); },
                testing::ThrowsMessage<Failure>(testing::HasSubstr(each.second)));
  }
}

TEST(TensorMap, ClearsBit85OfSmallTensorsOnly) {
  for (const uint64_t bytes : {131071, 131072}) {
    TensorMap map{};
    map.words.fill(~uint64_t{0});
    TensorMap expected = map;
    if (bytes == 131071) expected.words[1] = 0xFFFFFFFFFFDFFFFF;
    clear_small_tensor_bit(changed([&](auto& spec) { spec.bytes_spanned = bytes; }), map);
    EXPECT_EQ(map.words, expected.words);
  }
}

TEST(TensorMapCache, RequestsThatDifferInAnyOneFieldNeverShareAMap) {
  std::vector<Change> changes = {[](auto& spec) { spec.base = address(512); },
                                 [](auto& spec) { spec.bytes_spanned = 4096; },
                                 [](auto& spec) { spec.rank = 4; },
                                 [](auto& spec) { spec.dtype = DType::kFloat16; },
                                 [](auto& spec) { spec.swizzle_bytes = 0; },
                                 [](auto& spec) { spec.device = 1; },
                                 [](auto& spec) { spec.l2_promotion_bytes = 64; },
                                 [](auto& spec) { spec.l2_promotion_bytes = 128; },
                                 [](auto& spec) { spec.l2_promotion_bytes = 256; }};
  for (int i = 0; i < TensorMapSpec::kMaxRank; ++i) {
    changes.emplace_back([i](auto& spec) { spec.extents[i] += 1; });
    changes.emplace_back([i](auto& spec) { spec.box[i] = 8; });
    if (i > 0) changes.emplace_back([i](auto& spec) { spec.strides[i - 1] += 16; });
  }
  const auto cache = std::make_unique<TensorMapCache>(&encode_for_test);
  std::set<uint64_t> seen;
  for (const Change& change : changes) {
    const uint64_t original = cache->get(good_spec()).words[0];
    const uint64_t other = cache->get(changed(change)).words[0];
    EXPECT_NE(original, other);
    EXPECT_TRUE(seen.insert(other).second);
    EXPECT_EQ(cache->get(changed(change)).words[0], other) << "an equal request was encoded again";
  }
}

TEST(TensorMapCache, IsBoundedButHoldsAModelSWorthOfMaps) {
  const auto encodings_on_second_pass = [](uintptr_t tensors) {
    const auto cache = std::make_unique<TensorMapCache>(&encode_for_test);
    for (uintptr_t i = 1; i <= tensors; ++i) cache->get(good_spec(i << 13));
    const uint64_t before = encodings;
    for (uintptr_t i = 1; i <= tensors; ++i) cache->get(good_spec(i << 13));
    return encodings - before;
  };
  EXPECT_LE(encodings_on_second_pass(200), 20);
  EXPECT_GE(encodings_on_second_pass(5000), 5000 - TensorMapCache::kSets * TensorMapCache::kWays);
}

TEST(TensorMapCache, KeepsNothingFromAFailedEncoding) {
  const auto cache = std::make_unique<TensorMapCache>(&encode_for_test);
  const TensorMapSpec bad = changed([](auto& spec) { spec.rank = 0; });
  EXPECT_THROW(cache->get(bad), Failure);
  EXPECT_THROW(cache->get(bad), Failure);
}

TEST(TensorMapCache, GivesEachThreadItsOwnMapWhileOthersEvict) {
  const auto cache = std::make_unique<TensorMapCache>(&encode_for_test);
  std::atomic<int> wrong = 0;
  {
    std::vector<std::jthread> threads(8);
    for (uintptr_t thread = 0; thread < threads.size(); ++thread) {
      threads[thread] = std::jthread([&, thread] {
        for (uintptr_t i = 0; i < 100'000; ++i) {
          const uintptr_t number = 1 + i * (2 * thread + 1) % 3000;
          if (cache->get(good_spec(number)).words[1] != number * 256) ++wrong;
        }
      });
    }
  }
  EXPECT_EQ(wrong, 0);
}

}  // namespace
}  // namespace raggedmm
