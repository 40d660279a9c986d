// What the epilogues share. Four warps have a strip's sums, which get their bias, and go through a staging
// buffer to the output.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/elements.cuh"
#include "kernels/gemm/pipeline/layout.cuh"
#include "kernels/gemm/pipeline/params.hpp"
#include "kernels/isa/math.cuh"
#include "kernels/isa/tma.cuh"

namespace raggedmm::pipeline {

// Output rows that a warpgroup has yet to write.
struct Strip {
  const void* map = nullptr;
  int32_t slab = 0;
  int32_t column = 0;
  int32_t row = 0;
  int32_t rows = 0;

  RAGGEDMM_DEVICE void drop_rows(int32_t count) {
    row += count;
    rows -= count;
  }

  // Where to store a box so that it stops at the strip's last row: see kClipExtent.
  [[nodiscard]] RAGGEDMM_DEVICE isa::Coordinates<5> clipped(int32_t column_offset) const {
    return {column + column_offset, kClipExtent - rows, row + rows, kClipExtent, slab};
  }
};

// Where in the strip a thread's sum lies. The MMA's result is the strip's transpose.
RAGGEDMM_DEVICE uint32_t row_of_sum(int index) {
  return index / 4 * 8 + thread_in_warpgroup() % 4 * 2 + index % 2;
}
RAGGEDMM_DEVICE uint32_t column_of_sum(int index, uint32_t thread = thread_in_warpgroup()) {
  return thread / isa::kWarpSize * 16 + thread % isa::kWarpSize / 4 + index / 2 % 2 * 8;
}

// The bias of a thread's two columns, with the problem's scale. It is loaded before the mainloop, which hides
// the latency.
template <class Config>
class Bias {
 public:
  RAGGEDMM_DEVICE Bias(const Problem& problem, const Matrix& bias, const Tile& tile, int32_t strip_column)
      : problem_(problem),
        elements_(bias.data, problem.bias_dtype),
        applies_(isa::ballot(bias.data != nullptr && tile.is_blank == 0) != 0),
        bits_{elements_.minus_zero(), elements_.minus_zero()} {
    if (!applies_) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t column = std::min<uint32_t>(
          strip_column + column_of_sum(2 * i, Config::thread_in_strip()), tile.columns - 1);
      bits_[i] = elements_.load_bits(bias.offset(tile.group, 0, column));
    }
  }

  [[nodiscard]] RAGGEDMM_DEVICE bool applies() const {
    return applies_ || (!Config::kIsQuantized && problem_.scale != 1);
  }
  [[nodiscard]] RAGGEDMM_DEVICE float applied(float sum, int index) const {
    return isa::multiply_add(sum, Config::kIsQuantized ? 1 : problem_.scale,
                             elements_.widen(bits_[index / 2 % 2]));
  }

 private:
  const Problem& problem_;
  device::Elements<Config::kDType> elements_;
  bool applies_;  // the result of a vote, or ptxas works it out again for each height
  uint32_t bits_[2];
};

// A warpgroup's staging buffers, used in turn.
template <class Config>
class Staging {
 public:
  RAGGEDMM_DEVICE Staging(Config::Shared& shared, int warp)
      : buffers_(shared.staging[warp / 4][0]), warpgroup_(warp / 4), issues_(warp % 4 == 0) {}

  // Only the thread that issued a store can tell when its buffer is free.
  RAGGEDMM_DEVICE uint8_t* acquire() {
    if (issues_ && isa::elect_one()) isa::wait_for_copy_reads<Config::kStagingBuffers - 1>();
    sync();
    current_ = (current_ + 1) % Config::kStagingBuffers;
    return buffers_ + current_ * Config::kStagingBytes;
  }

  RAGGEDMM_DEVICE void sync() const { isa::sync_warpgroup(warpgroup_); }

  // Once every thread has written its part, one of them calls issue_stores().
  template <class IssueStores>
  RAGGEDMM_DEVICE void send(const IssueStores& issue_stores) const {
    isa::fence_shared_for_async();
    sync();
    if (issues_ && isa::elect_one()) {
      issue_stores();
      isa::commit_copies();
    }
  }

  // Waits until every store has read its buffer and its map.
  RAGGEDMM_DEVICE void drain() const {
    if (issues_ && isa::elect_one()) isa::wait_for_copy_reads<0>();
  }

 private:
  uint8_t* buffers_;
  int warpgroup_;
  bool issues_;
  uint32_t current_ = 0;
};

}  // namespace raggedmm::pipeline
