// How MMAs are told where a matrix lies in shared memory.
#pragma once

#include <cstdint>

#include "kernels/gemm/pipeline/geometry.hpp"
#include "kernels/isa/memory.cuh"

namespace raggedmm::pipeline {

inline constexpr int kMmaDepth = 16;
inline constexpr int kMmasPerBlock = kBlockDepth / kMmaDepth;
inline constexpr uint32_t kDescriptorUnit = 16;  // bytes

// It is built once, and passed through warp_uniform so that the compiler keeps it rather than rebuilds it. A
// stage and a step only add to its low word.
template <uint32_t kHigh, uint32_t kLeadingBytes, uint32_t kStepBytes>
class Descriptor {
 public:
  explicit RAGGEDMM_DEVICE Descriptor(isa::SharedAddress start) : low_(isa::warp_uniform(low_word(start))) {}

  [[nodiscard]] RAGGEDMM_DEVICE uint64_t at(uint32_t stage_offset, int step) const {
    return uint64_t{kHigh} << 32 |
           (low_ + stage_offset / kDescriptorUnit + step * (kStepBytes / kDescriptorUnit));
  }

 private:
  static RAGGEDMM_DEVICE int low_word(isa::SharedAddress start) {
    constexpr uint32_t kAddressMask = 0x3FFFF;
    return static_cast<int>((start & kAddressMask) / kDescriptorUnit | kLeadingBytes / kDescriptorUnit << 16);
  }

  uint32_t low_;
};

inline constexpr uint32_t kSwizzle128 = 1U << 30;
inline constexpr uint32_t kEightLinesBytes = 8 * kSwizzleBytes;
inline constexpr uint32_t kNextBoxBytes = kBlockDepth * kSwizzleBytes;  // ignored if K-major

// An operand in swizzled boxes, with a step for each MMA of a stage. Only the version differs between GPUs.
template <Major kMajor, uint32_t kVersion>
using SwizzledDescriptor = Descriptor<kSwizzle128 | kVersion << 14 | kEightLinesBytes / kDescriptorUnit,
                                      kNextBoxBytes, kMmaDepth*(kMajor == Major::kK ? 2 : kSwizzleBytes)>;

}  // namespace raggedmm::pipeline
