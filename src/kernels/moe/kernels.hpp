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
inline constexpr int kMostCombineThreads = 768;
inline constexpr int kVectorBytes = 16;    // what a thread moves at once
inline constexpr int kDotLanes = 8;        // that share a pair
inline constexpr int kLabelledRows = 128;  // by a warp at once
inline constexpr int kCopiedElements = 8;  // by a thread

// A warp gathers a stretch of a token at a time: this many vectors for each lane.
inline constexpr int kStretchVectors = 2;

RAGGEDMM_HOST_DEVICE int32_t stretches_in(int32_t columns, DType dtype, int vectors = kStretchVectors) {
  return ceil_div(ceil_div(columns, 32 * kVectorBytes / size_of(dtype)), vectors);
}

// A block that routes keeps a count for each expert. Each of its warps keeps a token's scores, and its
// experts and groups as they rank.
inline constexpr int kRouteSharedBytes = 96 * 1024;
inline constexpr int kRouterSharedBytes = 224 * 1024;

RAGGEDMM_HOST_DEVICE int32_t routing_bytes(const RouteRule& rule, int warps) {
  const auto of_each_expert = static_cast<int32_t>(round_up(rule.experts, 2) * sizeof(float));
  return of_each_expert + warps * (3 * of_each_expert + rule.groups * static_cast<int32_t>(sizeof(uint64_t)));
}
RAGGEDMM_HOST_DEVICE int routing_warps(const RouteRule& rule, int32_t bytes) {
  const int32_t shared = routing_bytes(rule, 0);
  return std::min((bytes - shared) / (routing_bytes(rule, 1) - shared), kSortThreads / 32);
}

struct CombineParams {
  CombineStep step;
  int32_t stretch_vectors;
};

struct LabelParams {
  LabelStep step;
  uint32_t* error_word;
};

// A block of these three takes one chunk of the tokens.
const void* route_kernel();
const void* count_kernel();
const void* sort_kernel(DType dtype);

const void* clear_counts_kernel();  // one block
const void* router_kernel();        // one cluster

// These work on a grid of any size.
const void* route_gradient_kernel();
const void* gather_codes_kernel();
const void* label_kernel(DType dtype);
const void* gather_kernel(DType dtype);
const void* combine_kernel(DType dtype);
const void* dot_kernel(DType dtype);
const void* activation_kernel(DType dtype);
const void* copy_kernel(DType dtype);

}  // namespace raggedmm::moe
