// Finds tiles by number, from group sizes that only the GPU knows.
#pragma once

#include <cstdint>

#include "core/device_errors.hpp"
#include "core/schedule.hpp"
#include "kernels/device/scan.cuh"
#include "kernels/isa/memory.cuh"
#include "kernels/isa/threads.cuh"

namespace raggedmm::device {

// One whole warp works a finder. It keeps a window of 32 segments, one in each lane, and only moves it
// forward, so any number of groups needs no memory.
template <class Schedule>
class TileFinder {
 public:
  RAGGEDMM_DEVICE TileFinder(const Problem& problem, const TileShape& tile_shape, uint32_t* error_word)
      : schedule_(problem, tile_shape), error_word_(error_word), next_value_(load_value(isa::lane_index())) {}

  // False once `number` is past the last tile. Numbers must not decrease from one call to the next.
  RAGGEDMM_DEVICE bool find(int32_t number, Tile& tile) {
    uint32_t lanes_past = 0;
    while ((lanes_past = isa::ballot(tiles_through_ > number)) == 0) {
      if (window_ + isa::kWarpSize >= schedule_.segment_count()) return false;
      advance_window();
    }
    const int owner = isa::lowest_set_bit(lanes_past);
    const Extent segment =
        schedule_.segment(window_ + owner, isa::shuffle(begin_, owner), isa::shuffle(end_, owner));
    tile = schedule_.tile(segment, number - isa::shuffle(tiles_before_, owner));
    return true;
  }

  // Once find() has returned false.
  [[nodiscard]] RAGGEDMM_DEVICE int32_t last_segment_begin() const {
    return isa::shuffle(begin_, schedule_.segment_count() - 1 - window_);
  }

 private:
  static constexpr int kLastLane = isa::kWarpSize - 1;

  [[nodiscard]] RAGGEDMM_DEVICE int64_t load_value(int32_t segment) const {
    return segment < schedule_.segment_count() ? schedule_.size_value(segment) : 0;
  }

  RAGGEDMM_DEVICE void advance_window() {
    window_ += isa::kWarpSize;
    const int32_t index = window_ + isa::lane_index();
    const int64_t value = next_value_;
    next_value_ = load_value(index + isa::kWarpSize);  // in flight while this window is in use

    const SpanRule rule = schedule_.span_rule();
    if (schedule_.spans_are_chained()) {
      const int32_t start = isa::shuffle(end_, kLastLane);
      const auto extend = [&](int32_t end, int32_t next) { return rule.extend(end, next); };
      end_ = extend(start, inclusive_scan(rule.clamp(value), extend));
      begin_ = isa::shuffle_up(end_, 1);
      if (isa::lane_index() == 0) begin_ = start;
    } else {
      end_ = rule.clamp(value);
    }
    if (index < schedule_.group_count() && !rule.honours(value, begin_, end_) && isa::block_index() == 0) {
      isa::atomic_or(error_word_, rule.cumulative ? kBadOffsets : kBadCounts);
    }

    const int32_t tiles =
        index < schedule_.segment_count() ? schedule_.tile_count(schedule_.segment(index, begin_, end_)) : 0;
    tiles_through_ = isa::shuffle(tiles_through_, kLastLane) + inclusive_sum(tiles);
    tiles_before_ = tiles_through_ - tiles;
  }

  Schedule schedule_;
  uint32_t* error_word_;
  int64_t next_value_;
  int32_t window_ = -isa::kWarpSize;  // lane 0's segment
  // This lane's segment: its span, and the numbers of its tiles.
  int32_t begin_ = 0;
  int32_t end_ = 0;
  int32_t tiles_before_ = 0;
  int32_t tiles_through_ = 0;
};

}  // namespace raggedmm::device
