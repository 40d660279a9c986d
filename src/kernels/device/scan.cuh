// Sums and maxima across the lanes of a warp.
#pragma once

#include <cstdint>

#include "kernels/isa/math.cuh"
#include "kernels/isa/threads.cuh"

namespace raggedmm::device {

template <class Combine>
RAGGEDMM_DEVICE int32_t inclusive_scan(int32_t value, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < isa::kWarpSize; distance *= 2) {
    const int32_t below = isa::shuffle_up(value, distance);
    if (isa::lane_index() >= distance) value = combine(below, value);
  }
  return value;
}

RAGGEDMM_DEVICE int32_t inclusive_sum(int32_t value) {
  return inclusive_scan(value, [](int32_t a, int32_t b) { return a + b; });
}

// Every lane gets the sum over its own run of kLanes lanes.
template <int kLanes>
RAGGEDMM_DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += isa::shuffle_xor(value, distance);
  return value;
}

// Every lane gets the greatest value in its own run of kLanes lanes, or NaN if that has one.
template <int kLanes>
RAGGEDMM_DEVICE float largest_over_lanes(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value = isa::max_or_nan(value, isa::shuffle_xor(value, distance));
  return value;
}

}  // namespace raggedmm::device
