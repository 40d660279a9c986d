// Scales that the consumers load themselves, a stage ahead, and so in any layout. A quad of lanes shares two
// columns, and lane t has the scales of block t among each 128 elements' four.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/gemm/pipeline/epilogue.cuh"
#include "kernels/gemm/sm90/scale_loader.cuh"
#include "kernels/isa/thread_copies.cuh"

namespace raggedmm::sm90 {

inline constexpr int kLaneBlock = kFp8Block / 4;

// The narrower a kind, the shorter its loop.
enum class ScaleKind : uint8_t {
  kBytes,   // MXFP4's. The others are INT4's
  kSimple,  // the next, in BF16 and without zero points
  kNative,  // they have the rows' dtype, and the codes are prepared
  kAny,
};

// One column's.
struct ScaleRow {
  const Scales& scales;
  int32_t row;
};

// A stage has kChunks of 128 elements. Past the reduction's end, scales are zero.
template <ScaleKind kKind, int kChunks>
class LaneScales {
 public:
  struct Loaded {
    uint32_t scales[2], zero_points[2];
  };

  // The two columns' scales must be alike.
  RAGGEDMM_DEVICE void begin(const ScaleRow (&columns)[2], const Tile& tile) {
    const Scales& first = columns[0].scales;
    const int bits = kKind == ScaleKind::kBytes ? byte_block_bits(Format::kMxFp4) : first.block_bits;
    const int32_t k = isa::lane_index() % 4 * kLaneBlock;
    const auto start = [&](const Matrix& all, int column, int size, Stream& stream) {
      const Matrix own = all.of(tile.group);
      stream.first[column] = static_cast<const uint8_t*>(own.data) +
                             own.offset(tile.group, columns[column].row, k >> bits) * size;
      stream.step = static_cast<uint32_t>(own.column_stride) * (kFp8Block >> bits) * size;
    };
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      start(columns[column].scales.blocks, column, size_in(first), scales_);
      if constexpr (kKind >= ScaleKind::kNative)
        start(columns[column].scales.zero_points, column, 1, zero_points_);
    }
    next_ = 0;
    end_ = static_cast<uint32_t>(tile.depth - k + kFp8Block - 1) / kFp8Block;
#pragma unroll
    for (Loaded& each : held_) load(first, each);
  }

  RAGGEDMM_DEVICE Loaded take(const Scales& kind, int chunk) {
    const Loaded own = held_[chunk];
    load(kind, held_[chunk]);
    return own;
  }

 private:
  struct Stream {
    const uint8_t* first[2];
    uint32_t step;

    template <class Element>
    [[nodiscard]] RAGGEDMM_DEVICE uint32_t at(int column, uint32_t chunk) const {
      return isa::load_constant(reinterpret_cast<const Element*>(first[column] + uint64_t{chunk} * step));
    }
  };

  static RAGGEDMM_DEVICE int size_in(const Scales& kind) {
    if (kKind == ScaleKind::kAny && kind.dtype == DType::kFloat32) return sizeof(float);
    return kKind == ScaleKind::kBytes ? 1 : 2;
  }

  RAGGEDMM_DEVICE void load(const Scales& kind, Loaded& to) {
    const auto size = next_ < end_ ? size_in(kind) : 0;
    const bool has_zero_points = kKind >= ScaleKind::kNative && next_ < end_ && kind.has_zero_points();
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      to.scales[column] = 0;
      if (size == 1) to.scales[column] = scales_.template at<uint8_t>(column, next_);
      if (size == 2) to.scales[column] = scales_.template at<uint16_t>(column, next_);
      if (size == 4) to.scales[column] = scales_.template at<uint32_t>(column, next_);
      to.zero_points[column] =
          has_zero_points ? zero_points_.template at<uint8_t>(column, next_) : kMiddleCode;
    }
    ++next_;
  }

  Stream scales_{}, zero_points_{};
  uint32_t next_ = 0, end_ = 0;
  Loaded held_[kChunks] = {};
};

// For a loader, which runs ahead: no consumer should wait for the memory bus, nor at a tile's start for L2.
RAGGEDMM_DEVICE void prefetch_scales(const ScaleRow& column, const Tile& tile) {
  constexpr int32_t kFetchBytes = 64;
  const Scales& scales = column.scales;
  const auto prefetch = [&](const Matrix& all, int size) {
    const Matrix own = all.of(tile.group);
    if (own.data == nullptr) return;
    const auto* first = static_cast<const uint8_t*>(own.data) + own.offset(tile.group, column.row, 0) * size;
    isa::prefetch_near(first);
    const int32_t bytes = own.column_stride == 1 ? (tile.depth >> scales.column_bits()) * size : 0;
#pragma unroll 1
    for (int32_t byte = bytes - 1; byte > 0; byte -= kFetchBytes) isa::prefetch_line(first + byte);
  };
  prefetch(scales.blocks, is_integer(scales.format) ? size_of(scales.dtype) : 1);
  prefetch(scales.zero_points, 1);
}

// One past the edge has the scales of the last.
template <class Config>
RAGGEDMM_DEVICE ScaleRow scale_row_of(const Params& params, const Tile& tile, int strip, uint32_t line) {
  const auto column = static_cast<int32_t>(Config::strip_column(params.problem, tile, strip) + line);
  return {scales_of_strip<Config>(params, strip),
          first_scale_row<Config>(params, strip, std::min(column, tile.columns - 1))};
}

// Those of a warpgroup's strip. It has the calls of ColumnScales, but no ring to turn.
template <class Config, ScaleKind kKind>
class StripScales {
 public:
  RAGGEDMM_DEVICE StripScales(const Params& params, Config::Shared& /*shared*/, int warpgroup)
      : params_(params), strip_(warpgroup) {}

  RAGGEDMM_DEVICE void begin_tile(const Tile& tile, int32_t /*strip_column*/) {
    lanes_.begin({scale_row_of<Config>(params_, tile, strip_, column_of_sum(0)),
                  scale_row_of<Config>(params_, tile, strip_, column_of_sum(2))},
                 tile);
  }
  template <int kLines>
  RAGGEDMM_DEVICE void next(uint32_t (& /*lines*/)[kLines][2]) const {}
  RAGGEDMM_DEVICE void end_tile() const {}

  [[nodiscard]] RAGGEDMM_DEVICE const Scales& kind() const { return params_.scales.right; }
  RAGGEDMM_DEVICE auto take(int chunk) { return lanes_.take(kind(), chunk); }

 private:
  const Params& params_;
  int strip_;
  LaneScales<kKind, Config::kStageDepth / kFp8Block> lanes_;
};

// What the scale loader does for them. FP8 rows have scales too, which it copies.
template <class Config>
class ScalePrefetcher {
 public:
  RAGGEDMM_DEVICE ScalePrefetcher(const Params& params, Config::Shared& shared)
      : params_(params), of_rows_(params, shared) {}

  RAGGEDMM_DEVICE void load(const Tile& tile) {
#pragma unroll 1
    for (int line = isa::lane_index(); line < kStrips * kStripColumns && tile.depth > 0;
         line += isa::kWarpSize)
      prefetch_scales(scale_row_of<Config>(params_, tile, line / kStripColumns, line % kStripColumns), tile);
    isa::sync_warp();
    if constexpr (Config::kHasScaleRing) of_rows_.load(tile);
  }

 private:
  struct NoLoader {
    RAGGEDMM_DEVICE NoLoader(const Params& /*params*/, Config::Shared& /*shared*/) {}
  };

  const Params& params_;
  std::conditional_t<Config::kHasScaleRing, ScaleLoader<Config>, NoLoader> of_rows_;
};

}  // namespace raggedmm::sm90
