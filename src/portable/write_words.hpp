// A kernel that writes its own arguments to device memory. Unlike a copy from the host, it can be captured in
// a graph: the values are frozen with the launch.
#pragma once

#include <cstdint>

namespace raggedmm::portable {

// A launch costs more the larger its arguments are, so there are two sizes.
inline constexpr int kFewWords = 68;
inline constexpr int kManyWords = 1020;
inline constexpr int kWriteWordsThreads = 64;

template <int kCapacity>
struct WordsParams {
  int32_t* destination;
  int32_t count;
  int32_t words[kCapacity];
};

template <int kCapacity>
const void* write_words_kernel();

}  // namespace raggedmm::portable
