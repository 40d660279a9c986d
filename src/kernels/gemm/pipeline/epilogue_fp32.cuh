// The epilogue that stages FP32: for FP32 results, for accumulation, and for outputs that TMA cannot write.
// There are no registers to hold such a strip back, so it is written before the next tile starts.
#pragma once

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
    constexpr int kSumsPerChunk = kChunkRows / 2;
#pragma unroll 1
    for (int index = 0; strip.rows > 0; ++index, strip.drop_rows(kChunkRows)) {
      auto* buffer = reinterpret_cast<float*>(staging_.acquire());
      device::static_switch<0, kCount / kSumsPerChunk>(index, [&](auto chunk) {
#pragma unroll
        for (int i = 0; i < kSumsPerChunk; ++i) {
          buffer[index_of(row_of_sum(i), column_of_sum(i, Config::thread_in_strip()))] =
              sums[decltype(chunk)::value * kSumsPerChunk + i] + bias.of_sum(i);
        }
      });
      if (params_.store_path == StorePath::kScatter) {
        staging_.sync();
#pragma unroll 1
        for (int row = 0; row < kChunkRows; row += kScatterRows) scatter(tile, strip, buffer, row);
      } else {
        staging_.send([&] { store_boxes(strip, isa::shared_address(buffer)); });
      }
    }
  }

  RAGGEDMM_DEVICE void advance(bool /*to_the_end*/) const {}
  RAGGEDMM_DEVICE void accept_nothing(const Strip& /*strip*/) const {}
  RAGGEDMM_DEVICE void drain() const { staging_.drain(); }

 private:
  // A chunk is two boxes, side by side in the output.
  static constexpr int kChunkRows = Config::kFp32StagedRows;
  static constexpr int kBoxColumns = kSwizzleBytes / sizeof(float);
  static constexpr int kBoxBytes = kChunkRows * kSwizzleBytes;
  static constexpr int kScatterRows = 16;  // more at a time would spill

  static RAGGEDMM_DEVICE uint32_t index_of(uint32_t row, uint32_t column) {
    const uint32_t byte =
        column / kBoxColumns * kBoxBytes + swizzled(row, column % kBoxColumns * sizeof(float));
    return byte / sizeof(float);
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
};

}  // namespace raggedmm::pipeline
