// 4-bit weights' scales that travel in their stage, as all but those of ScaleLoader do. Each column has the
// aligned words that hold the stage's scales, and then those that hold its zero points:
//
//   | skew | scales ... | zeros | skew | zero points ... | zeros |
//
// Consumers cannot load them from global memory a stage ahead: ptxas makes their other loads wait for those.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "kernels/gemm/pipeline/loader.cuh"
#include "kernels/gemm/sm90/expanders.cuh"
#include "kernels/isa/thread_copies.cuh"

namespace raggedmm::sm90 {

// The narrower a kind, the shorter its loop.
enum class ScaleKind : uint8_t {
  kAlignedBytes,  // the next, if prepared
  kBytes,         // MXFP4's and NVFP4's. The others are INT4's
  kSimple,        // the next, in BF16 and without zero points
  kNative,        // they have the rows' dtype, and the codes are prepared
  kAny,
};

constexpr bool is_of_integers(ScaleKind kind) {
  return kind != ScaleKind::kAlignedBytes && kind != ScaleKind::kBytes;
}
constexpr bool may_have_zero_points(ScaleKind kind) {
  return kind == ScaleKind::kNative || kind == ScaleKind::kAny;
}

// Where a column's first scale and zero point lie.
struct ScaleRow {
  const uint8_t *scales, *zero_points;
};

// Those of one group.
class ScaleRows {
 public:
  RAGGEDMM_DEVICE ScaleRows(const Scales& all, const ScaleStaging& staging, int32_t group)
      : scales_(all.blocks.of(group), group, staging.scales.size),
        zero_points_(all.zero_points.of(group), group, 1) {}

  [[nodiscard]] RAGGEDMM_DEVICE ScaleRow at(uint32_t row) const {
    return {scales_.start + row * scales_.pitch, zero_points_.start + row * zero_points_.pitch};
  }

 private:
  struct Rows {
    const uint8_t* start;
    int64_t pitch;

    RAGGEDMM_DEVICE Rows(const Matrix& own, int32_t group, uint32_t size)
        : start(static_cast<const uint8_t*>(own.data) + own.offset(group, 0, 0) * size),
          pitch(own.row_stride * size) {}
  };

  Rows scales_, zero_points_;
};

RAGGEDMM_DEVICE uint32_t skew_at(const uint8_t* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(uint32_t);
}

// A warp. Each lane has a column in every box of 32.
class ColumnCopier {
 public:
  static constexpr int kBoxes = kStrips * kStripColumns / isa::kWarpSize;

  template <class RowOf>
  RAGGEDMM_DEVICE ColumnCopier(const ScaleStaging& staging, int boxes, const RowOf& row_of)
      : staging_(staging), boxes_(boxes) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      rows_[box] = row_of(box);
      isa::pin(rows_[box].scales);
      isa::pin(rows_[box].zero_points);
    }
  }

  RAGGEDMM_DEVICE void copy(int32_t stage, isa::SharedAddress to) const {
    to += isa::lane_index() * staging_.column_bytes();
    copy_part<&ScaleRow::scales>(staging_.scales, stage, to);
    if (staging_.zero_points.room > 0)
      copy_part<&ScaleRow::zero_points>(staging_.zero_points, stage, to + staging_.scales.room);
  }

 private:
  static constexpr int kWord = sizeof(uint32_t);

  template <auto kField>
  RAGGEDMM_DEVICE void copy_part(const ScaleStaging::Part& part, int32_t stage, isa::SharedAddress to) const {
    const uint32_t start = stage * part.step;
    const auto for_each_box = [&](const auto& visit) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        if (box == kBoxes / 2 && boxes_ == box) break;
        visit(to + box * isa::kWarpSize * staging_.column_bytes(), rows_[box].*kField + start);
      }
    };
    const int32_t rest = part.in_row - static_cast<int32_t>(start);
    // Each lane's copy is a request of its own, so wide ones are far cheaper. So are those of a constant
    // size.
    const auto copy_pieces = [&](auto words) {
      constexpr uint32_t kWords = decltype(words)::value;
#pragma unroll 1
      for (int32_t at = 0; at < part.room; at += kWords * kWord)
        for_each_box([&](isa::SharedAddress own, const uint8_t* from) {
          isa::copy_words<kWords>(own + at, from + at, kWords * kWord);
        });
    };
    if (rest >= part.room) {
      if (part.piece == kWord) return copy_pieces(std::integral_constant<uint32_t, 1>());
      if (part.piece == 2 * kWord) return copy_pieces(std::integral_constant<uint32_t, 2>());
      if (part.piece == 4 * kWord) return copy_pieces(std::integral_constant<uint32_t, 4>());
    }
    for_each_box([&](isa::SharedAddress own, const uint8_t* from) {
      const uint8_t* first = from - skew_at(from);
      const int32_t in_words = static_cast<int32_t>(skew_at(from)) + rest;
#pragma unroll 1
      for (int32_t at = 0; at < part.room; at += kWord) {
        const int32_t bytes = std::clamp(in_words - at, 0, int{kWord});
        isa::copy_words<1>(own + at, first + (bytes > 0 ? at : 0), bytes);
      }
    });
  }

  const ScaleStaging& staging_;
  int boxes_;
  ScaleRow rows_[kBoxes];
};

// What a consumer reads of its two columns, for each 128 elements of a stage in turn.
template <class Config, ScaleKind kKind>
class StagedColumns {
 public:
  // A quad of lanes shares the columns, and for INT4 lane t gets what belongs to the t-th 32 elements. Of
  // one-byte scales each gets the `chunk`-th word.
  struct Loaded {
    uint32_t scales[2], zero_points[2];
  };

  StagedColumns() = default;
  // `offset` leads from a strip's codes to its first column's scales.
  template <class RowOf>
  RAGGEDMM_DEVICE StagedColumns(const Scales& kind, const ScaleStaging& staging, const RowOf& row_of,
                                uint32_t offset, uint32_t line)
      : kind_(&kind), staging_(&staging), own_(offset + line * staging.column_bytes()) {
    if (kKind == ScaleKind::kAlignedBytes) return;
    if (staging.scales.piece > 0 && (staging.zero_points.piece > 0 || staging.zero_points.room == 0)) return;
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const ScaleRow row = row_of(column);
      skews_ |= (skew_at(row.scales) | skew_at(row.zero_points) << 16) << 8 * column;
    }
  }

  [[nodiscard]] RAGGEDMM_DEVICE const Scales& kind() const { return *kind_; }

  // With those of another strip.
  RAGGEDMM_DEVICE void trade_with(StagedColumns& other) {
    std::swap(own_, other.own_);
    std::swap(skews_, other.skews_);
  }

  RAGGEDMM_DEVICE Loaded take(const uint8_t* strip, int chunk) {
    const ScaleStaging& staging = *staging_;
    const uint32_t block = (chunk * kFp8Block + isa::lane_index() % 4 * 32) >> staging.block_bits;
    Loaded loaded{};
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const uint8_t* own = strip + own_ + column * Config::kLinesToSecondColumn * staging.column_bytes();
      const uint32_t skew = isa::byte_of(skews_, column);
      if constexpr (kKind == ScaleKind::kBytes) {
        const auto* words = reinterpret_cast<const uint32_t*>(own) + chunk;
        loaded.scales[column] = isa::shift_pair_right(words[0], words[skew == 0 ? 0 : 1], 8 * skew);
      } else if constexpr (kKind == ScaleKind::kAlignedBytes) {
        loaded.scales[column] = reinterpret_cast<const uint32_t*>(own)[chunk];
      } else if (kKind == ScaleKind::kAny && kind_->dtype == DType::kFloat32) {
        loaded.scales[column] = reinterpret_cast<const uint32_t*>(own)[block];
      } else {
        loaded.scales[column] = reinterpret_cast<const uint16_t*>(own + skew)[block];
      }
      loaded.zero_points[column] = may_have_zero_points(kKind) && staging.zero_points.room > 0
                                       ? own[staging.scales.room + isa::byte_of(skews_, 2 + column) + block]
                                       : kMiddleCode;
    }
    if (is_of_integers(kKind) && chunk == Config::kStageDepth / kFp8Block - 1)
      skews_ = (skews_ + staging.scales.step * 0x0101 + staging.zero_points.step * 0x0101'0000) & 0x0303'0303;
    return loaded;
  }

 private:
  const Scales* kind_ = nullptr;
  const ScaleStaging* staging_ = nullptr;
  uint32_t own_ = 0;
  uint32_t skews_ = 0;  // of either column's scales, and then of their zero points
};

template <class Config>
RAGGEDMM_DEVICE ScaleRows scale_rows_of(const Params& params, const Tile& tile, int strip) {
  return {scales_of_strip<Config>(params, strip), params.staging, tile.group};
}

// One past the edge has the scales of the last.
template <class Config>
RAGGEDMM_DEVICE int32_t scale_row_number(const Params& params, const Tile& tile, int strip, uint32_t line) {
  const auto column = static_cast<int32_t>(Config::strip_column(params.problem, tile, strip) + line);
  return first_scale_row<Config>(params, strip, std::min(column, tile.columns - 1));
}

// Those of a warpgroup's strip. It has the calls of ColumnScales, but no ring to turn.
template <class Config, ScaleKind kKind>
class StripScales : public StagedColumns<Config, kKind> {
 public:
  RAGGEDMM_DEVICE StripScales(const Params& params, Config::Shared& /*shared*/, int warpgroup)
      : params_(params), strip_(warpgroup) {}

  RAGGEDMM_DEVICE void begin_tile(const Tile& tile, int32_t /*strip_column*/) {
    const auto row_of = [&](int column) {
      return scale_rows_of<Config>(params_, tile, strip_)
          .at(scale_row_number<Config>(params_, tile, strip_, column_of_sum(2 * column)));
    };
    StagedColumns<Config, kKind>::operator=({params_.scales.right, params_.staging, row_of,
                                             Config::stage_bytes(tile.rows) - strip_ * Config::kStripBytes,
                                             strip_ * kStripColumns + column_of_sum(0)});
  }
  template <int kLines>
  RAGGEDMM_DEVICE void next(uint32_t (& /*lines*/)[kLines][2]) const {}
  RAGGEDMM_DEVICE void end_tile() const {}

 private:
  const Params& params_;
  int strip_;
};

// A warp. It fills the same stages as the loader.
template <class Config>
class StagedScaleLoader {
 public:
  RAGGEDMM_DEVICE StagedScaleLoader(const Params& params, Config::Shared& shared)
      : params_(params), pool_(isa::shared_address(shared.pool)), ring_(shared.ring, 1) {}

  RAGGEDMM_DEVICE void load(const Tile& tile) {
    if (tile.depth == 0) return;
    const ScaleRows of_first = scale_rows_of<Config>(params_, tile, 0);
    const ScaleRows of_second =
        Config::has_up(params_.problem) ? scale_rows_of<Config>(params_, tile, 1) : of_first;
    const ColumnCopier columns(params_.staging, ColumnCopier::kBoxes, [&](int box) {
      return (box < 2 ? of_first : of_second)
          .at(scale_row_number<Config>(params_, tile, box / 2, box % 2 * isa::kWarpSize + isa::lane_index()));
    });
#pragma unroll 1
    for (int32_t index = 0; index < Config::block_count(tile); ++index) {
      isa::sync_warp();
      const auto stage = ring_.acquire(Config::bytes_with_scales(params_, tile.rows));
      columns.copy(index, pool_ + stage.offset + Config::stage_bytes(tile.rows));
      isa::arrive_after_thread_copies(stage.full);
    }
    pass_low_rank_stages<Config>(params_, tile, ring_);
  }

 private:
  const Params& params_;
  isa::SharedAddress pool_;
  Config::Ring::Producer ring_;
};

}  // namespace raggedmm::sm90
