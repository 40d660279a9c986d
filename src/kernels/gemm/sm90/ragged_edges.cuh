// The edges of a group in an FP8 weight gradient. TMA cannot cut a line there, so the consumers do.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/packed.cuh"
#include "kernels/gemm/sm90/config.cuh"

namespace raggedmm::sm90 {

// Keeps the codes from `begin` to `end` in each line of a stage. Both operands are cleared, as either may
// hold NaN there. The warpgroups that have rows share the work, and each count of them has a barrier of its
// own.
template <class Config>
RAGGEDMM_DEVICE void clear_other_groups(uint8_t* pool, uint32_t stage, uint32_t stage_bytes, int32_t begin,
                                        int32_t end) {
  using Piece = device::Packed<DType::kFloat32, 4>;
  constexpr uint32_t kPiecesInLine = kSwizzleBytes / sizeof(Piece);
  const auto thread = static_cast<uint32_t>(isa::thread_index());
  const uint32_t byte = thread % kPiecesInLine * sizeof(Piece);
  const auto bytes_below = [&](int32_t edge, int word) {
    const int32_t count = edge - static_cast<int32_t>(byte) - 4 * word;
    return count >= 4 ? ~0U : (1U << 8 * std::max(count, 0)) - 1;
  };
  const uint32_t warpgroups = (stage_bytes - Config::kLeftOffset) / Config::kLeftBoxBytes;
  const uint32_t threads = warpgroups * isa::kWarpgroupSize;
#pragma unroll 1
  for (uint32_t line = thread / kPiecesInLine; line < stage_bytes / kSwizzleBytes;
       line += threads / kPiecesInLine) {
    auto& piece = reinterpret_cast<Piece&>(pool[stage + swizzled(line, byte)]);
    Piece kept = piece;
#pragma unroll
    for (int word = 0; word < 4; ++word)
      kept.words[word] &= bytes_below(end, word) & ~bytes_below(begin, word);
    piece = kept;
  }
  isa::fence_shared_for_async();
  isa::sync_team(static_cast<int>(warpgroups), static_cast<int>(threads));
}

}  // namespace raggedmm::sm90
