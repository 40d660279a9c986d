// A bounded cache of encoded tensor maps. It returns copies, so nothing that it evicts is ever still in use.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include "core/tensor_map.hpp"

namespace raggedmm::gpu {

class TensorMapCache {
 public:
  static constexpr size_t kSets = 256;
  static constexpr size_t kWays = 4;
  using Encoder = TensorMap (*)(const TensorMapSpec&);

  explicit constexpr TensorMapCache(Encoder encode) : encode_(encode) {}

  TensorMap get(const TensorMapSpec& spec) {
    Set& set = sets_[set_of(spec)];
    const std::scoped_lock lock(set.mutex);
    for (size_t way = 0; way < set.used; ++way) {
      if (set.specs[way] == spec) return set.maps[way];
    }
    const TensorMap map = encode_(spec);
    const size_t way = set.used < kWays ? set.used++ : set.evictions++ % kWays;
    set.specs[way] = spec;
    set.maps[way] = map;
    return map;
  }

 private:
  struct Set {
    std::array<TensorMap, kWays> maps{};
    std::array<TensorMapSpec, kWays> specs{};
    std::mutex mutex;
    size_t used = 0;
    size_t evictions = 0;
  };

  // The hash only spreads the entries. A hit compares the whole spec.
  static size_t set_of(const TensorMapSpec& spec) {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    const uint64_t hash =
        (reinterpret_cast<uintptr_t>(spec.base) * kGoldenRatio + spec.bytes_spanned) * kGoldenRatio;
    return (hash >> 48) % kSets;
  }

  Encoder encode_;
  std::array<Set, kSets> sets_{};
};

}  // namespace raggedmm::gpu
