// The kernels for the layer's steps. Each takes its step as its one argument.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/route.hpp"
#include "core/steps.hpp"

namespace raggedmm::moe {

inline constexpr int kSortThreads = 1024;
inline constexpr int kSortSharedBytes = sizeof(int32_t) * (2 * kSortThreads + 32);
inline constexpr int kThreads = 256;  // of every other kernel
inline constexpr int kWarps = kThreads / 32;
// What their registers allow, for a grid that may have only one block on an SM.
inline constexpr int kMostThreads = 1024;
inline constexpr int kMostActivationCodesThreads = 768;
constexpr int most_combine_threads(bool is_short) { return is_short ? 512 : kMostThreads; }
inline constexpr int kVectorBytes = 16;         // what a thread moves at once
inline constexpr int kDotLanes = 8;             // that share a pair
inline constexpr int kLabelledRows = 128;       // by a warp at once
inline constexpr int kCopiedElements = 8;       // by a thread
inline constexpr int kQuantizedFeatures = 512;  // by a warp at once

// A warp gathers or combines a stretch of a token at a time: this many vectors for each lane.
inline constexpr int kStretchVectors = 2;
constexpr int combined_vectors(bool is_short) { return is_short ? 1 : kStretchVectors; }

RAGGEDMM_HOST_DEVICE int32_t stretches_in(int32_t columns, DType dtype, int vectors = kStretchVectors) {
  return ceil_div(ceil_div(columns, 32 * kVectorBytes / size_of(dtype)), vectors);
}

// A block that routes keeps a count for each expert. Each of its teams keeps its warps' messages, a token's
// experts as they rank, their scores, and the groups' ranks or the choice.
inline constexpr int kRouteSharedBytes = 98 * 1024;
inline constexpr int kTeamMessageBytes = 640;

RAGGEDMM_HOST_DEVICE int32_t routing_bytes(const RouteRule& rule, int teams) {
  const auto of_each_expert = static_cast<int32_t>(round_up(rule.experts, 2) * sizeof(float));
  const auto of_last = static_cast<int32_t>(std::max(rule.groups, rule.top_k / 2 + 1) * sizeof(uint64_t));
  return of_each_expert + teams * (kTeamMessageBytes + 3 * of_each_expert + of_last);
}

struct LabelParams {
  LabelStep step;
  uint32_t* error_word;
};

// A block of these three takes one chunk of the tokens.
const void* route_kernel();
const void* count_kernel();
const void* sort_kernel(DType dtype);

const void* clear_counts_kernel();  // one block
const void* router_kernel();        // as its step says

// These work on a grid of any size.
const void* route_gradient_kernel();
const void* gather_codes_kernel();
const void* label_kernel(DType dtype);
const void* gather_kernel(DType dtype);
const void* combine_kernel(DType dtype, bool is_short);  // a short one is for a small batch
const void* dot_kernel(DType dtype);
const void* activation_kernel(DType dtype);
const void* activation_codes_kernel();  // for a QuantizeStep
const void* copy_kernel(DType dtype);

}  // namespace raggedmm::moe
