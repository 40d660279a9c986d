// The epilogue of an FP8 weight gradient, whose output may be a list, be FP32, be added to, or have any
// strides.
#pragma once

#include <cstdint>

#include "kernels/gemm/pipeline/listed_maps.cuh"
#include "kernels/gemm/sm90/tall_epilogue.cuh"

namespace raggedmm::sm90 {

template <class Config>
class RaggedEpilogue : public TallEpilogue<Config> {
  using Base = TallEpilogue<Config>;
  using Base::box, Base::boxes_, Base::params_;

 public:
  RAGGEDMM_DEVICE RaggedEpilogue(const Params& params, Config::Shared& shared, int warp)
      : Base(params, shared, warp), maps_(params, shared) {}

  // For every tile, before its mainloop.
  RAGGEDMM_DEVICE void begin(const Tile& tile, bool has_sums) {
    maps_.next();
    if (has_sums && !adds_to_16_bits()) return;
    Base::send_staged();
    Base::drain();  // a list's map will be rewritten, or the boxes
    if (has_sums) fetch_old(tile);
  }

  RAGGEDMM_DEVICE void accept(const Tile& tile, TallSums& sums) {
    add_bias<Config>(params_, tile, sums);
    if (params_.store_path != StorePath::k16Bit) return store_fp32(tile, sums);
    if (adds_to_16_bits()) add_old(sums);
    Base::stage(tile, maps_.out(), sums);
  }

 private:
  static constexpr int kFp32Columns = kSwizzleBytes / sizeof(float);
  static constexpr int kSumsInFp32Box = kWarpRows * kFp32Columns / isa::kWarpSize;

  // TMA's own addition would round twice.
  [[nodiscard]] RAGGEDMM_DEVICE bool adds_to_16_bits() const {
    return params_.problem.accumulate && params_.store_path == StorePath::k16Bit;
  }

  RAGGEDMM_DEVICE void fetch_old(const Tile& tile) const {
    const Strip own = Base::own_rows(tile, nullptr);
    const Matrix out = params_.problem.out.of(tile.group);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int32_t first = Config::strip_column(params_.problem, tile, strip);
      const auto* corner = static_cast<const uint16_t*>(out.data) + out.offset(own.slab, own.row, first);
      for_each_octet_in_box([&](int32_t row, int32_t column, uint32_t place) {
        isa::copy_or_zero(box(strip) + place, corner + row * out.row_stride + column,
                          row < own.rows && first + column < tile.columns);
      });
    }
  }

  RAGGEDMM_DEVICE void add_old(TallSums& sums) const {
    isa::wait_for_thread_copies();
    isa::sync_warp();
    constexpr int kInStrip = kSumsInStrip / kOctet;
#pragma unroll
    for (int i = 0; i < kStrips * kInStrip; ++i) {
      device::Packed<Config::kDType, kOctet> old;
      isa::load_matrices(old.words, box(i / kInStrip) + line_of_squares(i % kInStrip));
#pragma unroll
      for (int j = 0; j < kOctet; ++j) sums[kOctet * i + j] += old[j];
    }
  }

  // The two boxes take turns.
  RAGGEDMM_DEVICE void store_fp32(const Tile& tile, const TallSums& sums) const {
    struct alignas(8) Two {
      float first, second;
    };
    const Strip own = Base::own_rows(tile, maps_.out());
#pragma unroll
    for (int part = 0; part < kStrips * kSumsInStrip / kSumsInFp32Box; ++part) {
      uint8_t* staged = boxes_ + part % 2 * kWarpBoxBytes;
      Base::template drain<1>();
#pragma unroll
      for (int i = 0; i < kSumsInFp32Box; i += 2) {
        const uint32_t place = swizzled(column_of_sum(i, isa::lane_index()), row_of_sum(i) * sizeof(float));
        reinterpret_cast<Two&>(staged[place]) = {sums[part * kSumsInFp32Box + i],
                                                 sums[part * kSumsInFp32Box + i + 1]};
      }
      const int32_t column = Config::strip_column(params_.problem, tile, part / 2) + part % 2 * kFp32Columns;
      if (params_.store_path == StorePath::kScatter) {
        scatter(tile, own, staged, column);
        continue;
      }
      Base::send(own, [&] {
        params_.store_path == StorePath::kFp32Add
            ? isa::add_box(own.map, own.clipped(column), box(part % 2), params_.out_policy)
            : isa::store_box(own.map, own.clipped(column), box(part % 2), params_.out_policy);
      });
    }
  }

  RAGGEDMM_DEVICE void scatter(const Tile& tile, const Strip& own, const uint8_t* staged,
                               int32_t first) const {
    const Problem& problem = params_.problem;
    const Matrix matrix = problem.out.of(tile.group);
    const device::Elements<Config::kDType> out(matrix.data, problem.out_dtype);
    const int32_t column = first + isa::lane_index();
    isa::sync_warp();
#pragma unroll 1
    for (int32_t row = 0; row < std::min(own.rows, int{kWarpRows}) && column < tile.columns; ++row) {
      const int64_t offset = matrix.offset(own.slab, own.row + row, column);
      const float sum =
          reinterpret_cast<const float&>(staged[swizzled(row, isa::lane_index() * sizeof(float))]);
      out.store(offset, problem.accumulate ? sum + out.widen(out.load_bits(offset)) : sum);
    }
    isa::sync_warp();
  }

  TileMaps<Config> maps_;
};

}  // namespace raggedmm::sm90
