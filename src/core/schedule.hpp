// The tile schedule, shared by every back end: groups become segments, and segments become tiles.
//
// A segment is a block of output rows that are all computed alike. Segment g is group g's product. After the
// groups come blank segments, for the rows that no group owns: those past the last offset, or past each
// slab's count. Tiles are numbered segment by segment, so no tile, and no cluster, spans two groups.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/failure.hpp"
#include "core/host_device.hpp"
#include "core/problem.hpp"

namespace raggedmm {

struct TileShape {
  int32_t max_rows = 0;
  int32_t row_step = 0;  // a segment's tiles start at multiples of this; it divides max_rows
  int32_t columns = 0;
  int32_t band = 0;  // how many row tiles cross the columns together, to share `right` through L2
};

// The rows and the stretch of the reduction that a segment or a tile covers.
struct Extent {
  int32_t group = 0;
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t first_k = 0;
  int32_t depth = 0;
  int32_t is_blank = 0;  // owned by no group: zero, without bias
  int32_t columns = 0;   // of the group's whole output

  // As an MXFP8 weight gradient needs it: Blackwell's MMAs cannot leave out part of a stage.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool has_padded_depth() const {
    return (first_k | depth) % kFp8Block == 0;
  }
};

struct Tile : Extent {
  int32_t first_column = 0;
};

// Where each group lies along the split dimension. Bad sizes are clamped, so that spans are always in order
// and in range.
struct SpanRule {
  int32_t limit;
  bool cumulative;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t clamp(int64_t value) const {
    return static_cast<int32_t>(std::clamp<int64_t>(value, 0, limit));
  }
  // The end of a group, from the end before it and its own clamped value. Associative, so a warp can scan it.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t extend(int32_t end, int32_t value) const {
    return cumulative ? std::max(end, value) : end + std::min(value, limit - end);
  }
  // Whether a span is what the caller asked for, with nothing clamped.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool honours(int64_t value, int32_t begin, int32_t end) const {
    return value == (cumulative ? end : end - begin);
  }
};

// The parameters say whether the groups split the reduction, and if not, whether they may split the rows. A
// kernel then carries no branch that it cannot take.
template <bool kRaggedDepth, bool kMaySplitRows = true>
class Schedule {
 public:
  RAGGEDMM_HOST_DEVICE Schedule(const Problem& problem, const TileShape& tile)
      : problem_(problem), shape_(problem.shape), tile_(tile) {}

  [[nodiscard]] RAGGEDMM_HOST_DEVICE SpanRule span_rule() const {
    if (has_ids()) return {shape_.groups, false};
    return {kRaggedDepth ? shape_.depth : shape_.rows, problem_.sizes.cumulative};
  }

  // Slabs each start at row zero; other groups start where the last one ended.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool spans_are_chained() const {
    return kRaggedDepth || (kMaySplitRows && shape_.split == Split::kRows && !has_ids());
  }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t group_count() const {
    return lists_groups() || has_ids() ? shape_.rows : shape_.groups;
  }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t segment_count() const {
    if (kRaggedDepth || problem_.accumulate || problem_.leaves_blanks) return group_count();
    if (spans_are_chained()) return shape_.groups + 1;
    return problem_.sizes.data != nullptr ? 2 * shape_.groups : shape_.groups;
  }

  // The caller's offset or count for a segment. The blank segment of chained rows reaches to the limit.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int64_t size_value(int32_t segment) const {
    if (has_ids()) {
      const GroupSizes& ids = problem_.sizes;
      int64_t id = ids[segment];
      if (ids.groups != nullptr) id = id >= 0 && id < ids.mapped_ids ? ids.groups[id] : -1;
      return id >= 0 && id < shape_.groups ? id + 1 : 0;
    }
    const bool is_blank = !kRaggedDepth && segment >= shape_.groups;
    if (problem_.sizes.data == nullptr || (is_blank && spans_are_chained())) return span_rule().limit;
    return problem_.sizes[is_blank ? segment - shape_.groups : segment];
  }

  // A segment, given its clamped span.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE Extent segment(int32_t index, int32_t begin, int32_t end) const {
    if constexpr (kRaggedDepth) {
      const bool changes_nothing = begin == end && problem_.accumulate && problem_.bias.data == nullptr;
      return {index, 0, changes_nothing ? 0 : shape_.rows, begin, end - begin, 0, shape_.columns};
    } else {
      if (has_ids()) return {end - 1, index, end > 0 ? 1 : 0, 0, shape_.depth, 0, shape_.columns};
      if (problem_.shapes != nullptr) {
        const ListedShape own = problem_.shapes[index];
        return {index, 0, own.rows, 0, own.depth, 0, own.columns};
      }
      if (index < shape_.groups)
        return {lists_groups() ? problem_.sizes.groups[index] : index,
                begin,
                end - begin,
                0,
                shape_.depth,
                0,
                shape_.columns};
      if (spans_are_chained()) return {0, begin, end - begin, 0, 0, 1, shape_.columns};
      return {index - shape_.groups, end, shape_.rows - end, 0, 0, 1, shape_.columns};
    }
  }

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t tile_count(const Extent& segment) const {
    return static_cast<int32_t>(row_tiles(segment) * column_tiles(segment));
  }

  // Tile `index` of a segment. The rows are cut as evenly as the step allows: a short last tile would stream
  // all of its weights for little work. Tiles run down a band, then across the columns, then to the next
  // band.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE Tile tile(const Extent& segment, int32_t index) const {
    const uint32_t all_row_tiles = row_tiles(segment);
    const uint32_t band = ceil_div(all_row_tiles, ceil_div<uint32_t>(all_row_tiles, tile_.band));
    const uint32_t band_start = index / (band * column_tiles(segment)) * band;
    const uint32_t band_size = std::min(band, all_row_tiles - band_start);
    const uint32_t within_band = index - band_start * column_tiles(segment);
    const auto height = round_up<uint32_t>(ceil_div<uint32_t>(segment.rows, all_row_tiles), tile_.row_step);
    const auto rows_above = static_cast<int32_t>((band_start + within_band % band_size) * height);

    Tile result{segment, static_cast<int32_t>(within_band / band_size * tile_.columns)};
    result.first_row += rows_above;
    result.rows = std::min(static_cast<int32_t>(height), segment.rows - rows_above);
    return result;
  }

 private:
  // See GroupSizes. An id's span is from zero to one past it, or empty.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool lists_groups() const {
    return !kRaggedDepth && kMaySplitRows && problem_.sizes.groups != nullptr;
  }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool has_ids() const {
    return !kRaggedDepth && kMaySplitRows && problem_.sizes.are_ids;
  }

  // Unsigned, because the GPU divides those faster.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE uint32_t row_tiles(const Extent& segment) const {
    return ceil_div<uint32_t>(segment.rows, tile_.max_rows);
  }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE uint32_t column_tiles(const Extent& segment) const {
    return ceil_div<uint32_t>(segment.columns, tile_.columns);
  }

  const Problem& problem_;
  const Shape& shape_;
  const TileShape& tile_;
};

// Calls visit(segment) for each segment in turn. This is the serial form of kernels/device/tile_finder.cuh.
template <bool kRaggedDepth, class Visitor>
void for_each_segment(const Schedule<kRaggedDepth>& schedule, const Visitor& visit) {
  const SpanRule rule = schedule.span_rule();
  int32_t end = 0;
  for (int32_t index = 0; index < schedule.segment_count(); ++index) {
    const int32_t begin = schedule.spans_are_chained() ? end : 0;
    end = rule.extend(begin, rule.clamp(schedule.size_value(index)));
    visit(schedule.segment(index, begin, end));
  }
}

// No group sizes give more tiles than this. It is a double because it may be too large for the kernels.
inline double max_tile_count(const Problem& problem, const TileShape& tile) {
  if (problem.shapes != nullptr) {
    return problem.sum_over_slabs([&](const ListedShape& own) {
      return 1.0 * ceil_div(own.rows, tile.max_rows) * ceil_div(own.columns, tile.columns);
    });
  }
  const Shape& shape = problem.shape;
  const double groups = shape.groups;
  const double whole = ceil_div(shape.rows, tile.max_rows);
  double row_tiles = groups * whole;
  if (shape.split == Split::kRows) row_tiles = std::min<double>(whole + groups, shape.rows);
  if (shape.split == Split::kSlabs) row_tiles += groups;
  return row_tiles * ceil_div(shape.columns, tile.columns);
}

// Tiles are numbered in 32 bits, with room to count past the last.
inline void require_countable_tiles(const Problem& problem, const TileShape& tile) {
  constexpr double kMaxTiles = 1 << 30;
  RAGGEDMM_REQUIRE(max_tile_count(problem, tile) <= kMaxTiles,
                   "out has up to %.0f tiles, expected at most 2^30", max_tile_count(problem, tile));
}

}  // namespace raggedmm
