// A kernel that writes its own arguments to device memory. Unlike a copy from the host, it can be captured in
// a graph: the values are frozen with the launch.
#pragma once

#include <cstdint>

namespace raggedmm::portable {

inline constexpr int kPieceBytes = 16;  // what one thread writes
inline constexpr int kWriteBytesThreads = 128;

// A launch costs more the larger its arguments are, so there are four sizes, up to the limit of 32,764 bytes.
inline constexpr int kTinyCapacity = 48;
inline constexpr int kSmallCapacity = 1008;
inline constexpr int kMediumCapacity = 4080;
inline constexpr int kLargeCapacity = 32736;

// Writes bytes[begin, end) to the same places from `base`, which is aligned to a piece.
template <int kCapacity>
struct BytesParams {
  uint8_t* base;
  int32_t begin, end;
  alignas(kPieceBytes) uint8_t bytes[kCapacity];
};

template <int kCapacity>
const void* write_bytes_kernel();

}  // namespace raggedmm::portable
