// The kernels for the layer's steps. Each takes its step as its one argument.
#pragma once

#include <cstdint>

#include "core/steps.hpp"

namespace raggedmm::moe {

inline constexpr int kSortThreads = 1024;
inline constexpr int kSortSharedBytes = sizeof(int32_t) * (2 * kSortThreads + 32);
inline constexpr int kThreads = 256;  // of every other kernel
inline constexpr int kWarps = kThreads / 32;
inline constexpr int kVectorBytes = 16;    // what a thread moves at once
inline constexpr int kLabelledRows = 128;  // by a warp at once

struct LabelParams {
  LabelStep step;
  uint32_t* error_word;
};

// A block of these two takes one chunk of the pairs.
const void* count_kernel();
const void* sort_kernel(DType dtype);

// These work on a grid of any size.
const void* label_kernel(DType dtype);
const void* gather_kernel(DType dtype);
const void* combine_kernel(DType dtype);
const void* dot_kernel(DType dtype);
const void* activation_kernel(DType dtype);

}  // namespace raggedmm::moe
