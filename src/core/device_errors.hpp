// The bits of the status word, in which kernels report bad input that only the GPU can see.
#pragma once

#include <cstdint>

namespace raggedmm {

inline constexpr uint32_t kBadOffsets = 1U << 0;
inline constexpr uint32_t kBadCounts = 1U << 1;
inline constexpr uint32_t kBadGlobalScale = 1U << 2;
inline constexpr uint32_t kBadIds = 1U << 3;
inline constexpr uint32_t kOverflow = 1U << 4;
inline constexpr uint32_t kUnpaddedGroups = 1U << 5;

}  // namespace raggedmm
