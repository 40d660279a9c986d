// The epilogue for 16-bit results whose columns are contiguous, as in a transposed forward pass. A group may
// start at any element of a column, which TMA cannot, so each warp stores its own 16 columns.
#pragma once

#include <cstdint>

#include "kernels/device/packed.cuh"
#include "kernels/gemm/pipeline/rounding_epilogue.cuh"

namespace raggedmm::pipeline {

template <class Config>
class ColumnStore {
 public:
  static constexpr bool kTakesEveryStrip = false;

  RAGGEDMM_DEVICE ColumnStore(const Params& params, Config::Shared& shared, int warp)
      : problem_(params.problem), buffer_(shared.staging[warp / 4][0]) {}

  RAGGEDMM_DEVICE void take(PendingStrip<Config>& strip, bool to_the_end) {
#pragma unroll 1
    while (strip.rest().rows > 0) {
      isa::sync_warp();
      strip.stage_chunk(isa::shared_address(buffer_));
      isa::sync_warp();
      if (isa::lane_index() < strip.rest().rows) store_own_row(strip.rest());
      isa::sync_warp();
      strip.drop_chunk();
      if (!to_the_end) break;
    }
  }

  RAGGEDMM_DEVICE void drain() const {}

 private:
  using Octet = device::Packed<Config::kDType, kOctet>;
  static constexpr int kWarpColumns = 16;
  static_assert(PendingStrip<Config>::kChunkRows == isa::kWarpSize);

  RAGGEDMM_DEVICE void store_own_row(const Strip& rest) const {
    const Matrix& out = problem_.out;
    const int32_t first = Config::thread_in_strip() / isa::kWarpSize * kWarpColumns;
    const int32_t columns = problem_.shape.columns - rest.column - first;
    uint16_t* to = static_cast<uint16_t*>(out.data) +
                   out.offset(rest.slab, rest.row + isa::lane_index(), rest.column + first);
#pragma unroll
    for (int octet = 0; octet < kWarpColumns; octet += kOctet) {
      const Octet own =
          reinterpret_cast<const Octet&>(buffer_[swizzled(isa::lane_index(), (first + octet) * sizeof *to)]);
#pragma unroll
      for (int i = 0; i < kOctet; ++i, to += out.column_stride) {
        if (octet + i < columns) *to = static_cast<uint16_t>(own.words[i / 2] >> i % 2 * 16);
      }
    }
  }

  const Problem& problem_;
  const uint8_t* buffer_;
};

template <class Config>
struct EpilogueColumns : RoundingEpilogue<Config, ColumnStore<Config>> {
  using RoundingEpilogue<Config, ColumnStore<Config>>::RoundingEpilogue;
  static constexpr int kRowStep = Config::kFp32RowStep;  // fewer heights, and so less code
};

}  // namespace raggedmm::pipeline
