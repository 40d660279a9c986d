#include "core/tensor_map.hpp"

#include <algorithm>
#include <cinttypes>
#include <initializer_list>

#include "core/failure.hpp"

namespace raggedmm {
namespace {

void require(bool holds, const char* what, uint64_t value, const char* expected) {
  if (!holds)
    fail(RAGGEDMM_UNSUPPORTED_LAYOUT, "tensor map %s is %" PRIu64 ", expected %s", what, value, expected);
}

bool is_one_of(int32_t value, std::initializer_list<int32_t> choices) {
  return std::ranges::count(choices, value) > 0;
}

}  // namespace

void require_encodable(const TensorMapSpec& spec) {
  const auto address = reinterpret_cast<uintptr_t>(spec.base);
  require(spec.rank >= 1 && spec.rank <= TensorMapSpec::kMaxRank, "rank", spec.rank, "1 to 5");
  require(address != 0 && address % kTmaAlignment == 0, "address", address, "a multiple of 16 that is not 0");
  require(is_one_of(spec.swizzle_bytes, {0, 32, 64, 128}), "swizzle", spec.swizzle_bytes, "0, 32, 64 or 128");
  require(is_one_of(spec.l2_promotion_bytes, {0, 64, 128, 256}), "L2 promotion", spec.l2_promotion_bytes,
          "0, 64, 128 or 256");
  for (int i = 0; i < spec.rank; ++i) {
    require(spec.extents[i] >= 1 && spec.extents[i] <= uint64_t{1} << 32, "extent", spec.extents[i],
            "1 to 2^32");
    require(spec.box[i] >= 1 && spec.box[i] <= 256, "box side", spec.box[i], "1 to 256");
  }
  for (int i = 0; i + 1 < spec.rank; ++i) {
    const uint64_t stride = spec.strides[i];
    require(is_tma_stride(static_cast<int64_t>(stride)), "stride", stride,
            "a positive multiple of 16 bytes under 2^40");
  }
  const int inner_bytes = static_cast<int>(spec.box[0]) * size_of(spec.dtype);
  require(inner_bytes % kTmaAlignment == 0, "inner box side", inner_bytes, "a multiple of 16 bytes");
  require(spec.swizzle_bytes == 0 || inner_bytes <= spec.swizzle_bytes, "inner box side", inner_bytes,
          "at most the swizzle's bytes");
}

void clear_small_tensor_bit(const TensorMapSpec& spec, TensorMap& map) {
  constexpr uint64_t kSmallBytes = uint64_t{128} * 1024;
  constexpr int kBit = 85;
  if (spec.bytes_spanned < kSmallBytes) map.words[kBit / 64] &= ~(uint64_t{1} << kBit % 64);
}

}  // namespace raggedmm
