// Tensor maps, which tell TMA how a tensor lies in memory and which box of it one copy moves.
#pragma once

#include <array>
#include <cstdint>

#include "core/dtype.hpp"

namespace raggedmm {

// An encoded map. As a kernel parameter it is constant.
struct alignas(128) TensorMap {
  std::array<uint64_t, 16> words;
};

// The L2 eviction hints, as TMA instructions take them.
enum class CachePolicy : uint64_t {
  kEvictNormal = 0x1000000000000000,
  kEvictFirst = 0x12F0000000000000,
  kEvictLast = 0x14F0000000000000,
};

// Everything that a map is encoded from, and so the key of the cache. Dimensions are innermost first.
struct TensorMapSpec {
  static constexpr int kMaxRank = 5;

  const void* base = nullptr;
  uint64_t bytes_spanned = 0;  // by the tensor itself: a map with overlapping dimensions claims more
  std::array<uint64_t, kMaxRank> extents{};
  std::array<uint64_t, kMaxRank - 1> strides{};  // in bytes, from the second dimension on
  std::array<uint32_t, kMaxRank> box{};
  int32_t rank = 0;
  DType dtype = DType::kBFloat16;
  int32_t swizzle_bytes = 0;
  int32_t l2_promotion_bytes = 0;
  int32_t device = 0;

  bool operator==(const TensorMapSpec&) const = default;
};

// TMA wants addresses and strides to be multiples of this, and strides under the limit.
inline constexpr int kTmaAlignment = 16;
inline constexpr int64_t kTmaStrideLimit = int64_t{1} << 40;
constexpr bool is_tma_stride(int64_t bytes) {
  return bytes > 0 && bytes % kTmaAlignment == 0 && bytes < kTmaStrideLimit;
}

// Throws if a spec breaks any limit of the hardware.
void require_encodable(const TensorMapSpec& spec);

// Some drivers set a bit in the maps of small tensors under which loads fault at the end of an allocation.
void clear_small_tensor_bit(const TensorMapSpec& spec, TensorMap& map);

}  // namespace raggedmm
