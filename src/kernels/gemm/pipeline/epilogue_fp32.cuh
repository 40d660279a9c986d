// The epilogue that stages FP32: for FP32 results, and for outputs that TMA cannot write. A strip's last rows
// may wait in spare registers, and leave during the next tile's MMAs. The others are written at once.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/elements.cuh"
#include "kernels/device/static_switch.cuh"
#include "kernels/gemm/pipeline/epilogue.cuh"

namespace raggedmm::pipeline {

template <class Config>
class EpilogueFp32 {
 public:
  static constexpr int kRowStep = Config::kFp32RowStep;

  RAGGEDMM_DEVICE EpilogueFp32(const Params& params, Config::Shared& shared, int warp)
      : params_(params), staging_(shared, warp) {}

  template <int kCount>
  RAGGEDMM_DEVICE void accept(const Tile& tile, Strip strip, const float (&sums)[kCount],
                              const Bias<Config>& bias) {
    constexpr int kFirstHeld = std::max(kCount - kHeldSums, 0);
    const bool scatters = params_.store_path == StorePath::kScatter;
    const auto total = [&](int i) { return bias.applied(sums[i], i); };
#pragma unroll 1
    for (int chunk = 0; strip.rows > 0 && (scatters || chunk < kFirstHeld / kSumsPerChunk);
         ++chunk, strip.drop_rows(kChunkRows)) {
      const float* buffer = stage_chunk<kCount>(chunk, total);
      if (scatters) {
        staging_.sync();
#pragma unroll 1
        for (int row = 0; row < kChunkRows; row += kScatterRows) scatter(tile, strip, buffer, row);
      } else {
        staging_.send([&] { store_boxes(strip, isa::shared_address(buffer)); });
      }
    }
#pragma unroll
    for (int i = 0; i < kHeldSums; ++i) held_[i] = kFirstHeld + i < kCount ? total(kFirstHeld + i) : 0;
    rest_ = strip;
    chunk_ = 0;
  }

  // Stores the next chunk of the last strip, or all that is left of it.
  RAGGEDMM_DEVICE void advance(bool to_the_end) {
    if constexpr (kHeldSums > 0) {
#pragma unroll 1
      while (rest_.rows > 0) {
        const float* buffer = stage_chunk<kHeldSums>(chunk_++, [&](int i) { return held_[i]; });
        staging_.send([&] { store_boxes(rest_, isa::shared_address(buffer)); });
        rest_.drop_rows(kChunkRows);
        if (!to_the_end) break;
      }
    }
  }

  RAGGEDMM_DEVICE void accept_nothing(const Strip& /*strip*/) const {}
  RAGGEDMM_DEVICE void drain() const { staging_.drain(); }

  // Where one of a thread's sums lies in two boxes of so many rows. All but four places are constants apart.
  template <int kRows>
  static RAGGEDMM_DEVICE uint32_t index_of_sum(int index) {
    return index_of<kRows>(row_of_sum(index % 4), column_of_sum(index, Config::thread_in_strip())) +
           index / 4 * 8 * kBoxColumns;
  }

 private:
  // A chunk is two boxes, side by side in the output.
  static constexpr int kChunkRows = Config::kFp32StagedRows;
  static constexpr int kBoxColumns = kSwizzleBytes / sizeof(float);
  static constexpr int kBoxBytes = kChunkRows * kSwizzleBytes;
  static constexpr int kScatterRows = Config::kLoadsStrips ? 16 : 8;  // more at a time would spill
  static constexpr int kSumsPerChunk = kChunkRows / 2;
  static constexpr int kHeldSums = Config::kHeldFp32Rows / 2;

  template <int kRows = kChunkRows>
  static RAGGEDMM_DEVICE uint32_t index_of(uint32_t row, uint32_t column) {
    const uint32_t byte =
        column / kBoxColumns * kRows * kSwizzleBytes + swizzled(row, column % kBoxColumns * sizeof(float));
    return byte / sizeof(float);
  }

  // Writes one chunk of value(0) to value(kCount - 1) into the next buffer.
  template <int kCount, class Value>
  RAGGEDMM_DEVICE const float* stage_chunk(int index, const Value& value) {
    auto* buffer = reinterpret_cast<float*>(staging_.acquire());
    device::static_switch<0, kCount / kSumsPerChunk>(index, [&](auto chunk) {
#pragma unroll
      for (int i = 0; i < kSumsPerChunk; ++i) {
        buffer[index_of_sum<kChunkRows>(i)] = value(decltype(chunk)::value * kSumsPerChunk + i);
      }
    });
    return buffer;
  }

  RAGGEDMM_DEVICE void store_boxes(const Strip& strip, isa::SharedAddress buffer) const {
#pragma unroll
    for (int box = 0; box < kStripColumns / kBoxColumns; ++box) {
      const isa::Coordinates<5> to = strip.clipped(box * kBoxColumns);
      if (params_.store_path == StorePath::kFp32Add) {
        isa::add_box(strip.map, to, buffer + box * kBoxBytes, params_.out_policy);
      } else {
        isa::store_box(strip.map, to, buffer + box * kBoxBytes, params_.out_policy);
      }
    }
  }

  // Neighbouring lanes follow the output's smaller stride. Old values are all loaded first, to wait once.
  RAGGEDMM_DEVICE void scatter(const Tile& tile, const Strip& strip, const float* buffer,
                               int first_row) const {
    constexpr int kPerThread = kScatterRows * kStripColumns / isa::kWarpgroupSize;
    const Problem& problem = params_.problem;
    const Matrix own = problem.out.of(tile.group);
    const device::Elements<Config::kDType> out(own.data, problem.out_dtype);
    const auto thread = static_cast<int>(Config::thread_in_strip());
    const bool along_columns = own.column_stride <= own.row_stride;
    const int row = first_row + (along_columns ? thread / kStripColumns : thread % kScatterRows);
    const int column = along_columns ? thread % kStripColumns : thread / kScatterRows;
    const int row_step = along_columns ? isa::kWarpgroupSize / kStripColumns : 0;
    const int column_step = along_columns ? 0 : isa::kWarpgroupSize / kScatterRows;
    const int64_t first = own.offset(strip.slab, strip.row + row, strip.column + column);
    const int64_t step = own.offset(0, row_step, column_step);
    const auto is_inside = [&](int i) {
      return row + i * row_step < strip.rows && strip.column + column + i * column_step < tile.columns;
    };

    uint32_t old_bits[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      old_bits[i] = problem.accumulate && is_inside(i) ? out.load_bits(first + i * step) : out.minus_zero();
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const float sum = buffer[index_of(row + i * row_step, column + i * column_step)];
      if (is_inside(i)) out.store(first + i * step, sum + out.widen(old_bits[i]));
    }
  }

  const Params& params_;
  Staging<Config> staging_;
  Strip rest_;
  int chunk_ = 0;
  float held_[std::max(kHeldSums, 1)] = {};
};

}  // namespace raggedmm::pipeline
