#include "core/schedule.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <vector>

namespace raggedmm {
namespace {

constexpr int kUncovered = -2;
constexpr int kBlank = -1;

// For each output element: the group that computes it, and over which stretch of the reduction.
using Owner = std::array<int, 3>;

struct Setting {
  Split split;
  std::vector<int32_t> sizes;
  int32_t spare;
  int32_t columns;
  TileShape tile;
  bool cumulative;
  bool accumulate;
};

Shape shape_of(const Setting& setting) {
  const int32_t total = std::reduce(setting.sizes.begin(), setting.sizes.end()) + setting.spare;
  const auto groups = static_cast<int32_t>(setting.sizes.size());
  if (setting.split == Split::kRows) return {setting.split, groups, total, setting.columns, 7};
  if (setting.split == Split::kDepth)
    return {setting.split, groups, 5 + setting.spare, setting.columns, total};
  return {setting.split, groups, std::ranges::max(setting.sizes) + setting.spare, setting.columns, 7};
}

size_t place(const Shape& shape, int group, int row, int column) {
  const size_t slab = shape.split == Split::kRows ? 0 : group;
  return (slab * shape.rows + row) * shape.columns + column;
}

std::vector<Owner> outputs(const Shape& shape, int owner) {
  return std::vector<Owner>(place(shape, shape.groups - 1, shape.rows, 0), Owner{owner, 0, 0});
}

// Straight from the definition of each form.
std::vector<Owner> expected_owners(const Setting& setting, const Shape& shape) {
  std::vector<Owner> owners = outputs(shape, setting.accumulate ? kUncovered : kBlank);
  const bool splits_depth = shape.split == Split::kDepth;
  for (int group = 0, start = 0; group < shape.groups; start += setting.sizes[group++]) {
    const int size = setting.sizes[group];
    if (size == 0 && setting.accumulate) continue;
    const auto first =
        static_cast<ptrdiff_t>(place(shape, group, shape.split == Split::kRows ? start : 0, 0));
    std::fill_n(owners.begin() + first, (splits_depth ? shape.rows : size) * shape.columns,
                splits_depth ? Owner{group, start, size} : Owner{group, 0, shape.depth});
  }
  return owners;
}

template <bool kRaggedDepth>
std::vector<Tile> tiles_of(const Problem& problem, const TileShape& tile_shape) {
  const Schedule<kRaggedDepth> schedule(problem, tile_shape);
  std::vector<Tile> tiles;
  for_each_segment(schedule, [&](const Extent& segment) {
    for (int32_t i = 0; i < schedule.tile_count(segment); ++i) tiles.push_back(schedule.tile(segment, i));
  });
  return tiles;
}

testing::AssertionResult covers_every_element_once(const Setting& setting) {
  const Shape shape = shape_of(setting);
  std::vector<int32_t> values = setting.sizes;
  if (setting.cumulative) std::partial_sum(values.begin(), values.end(), values.begin());
  const Problem problem{.shape = shape,
                        .sizes = {values.data(), 1, false, setting.cumulative},
                        .accumulate = setting.accumulate};
  const std::vector<Tile> tiles = shape.split == Split::kDepth ? tiles_of<true>(problem, setting.tile)
                                                               : tiles_of<false>(problem, setting.tile);
  const auto failure = [&](const char* what) {
    return testing::AssertionFailure() << what << " for sizes " << testing::PrintToString(setting.sizes);
  };
  if (static_cast<double>(tiles.size()) > max_tile_count(problem, setting.tile))
    return failure("too many tiles");

  std::vector<Owner> owners = outputs(shape, kUncovered);
  for (const Tile& tile : tiles) {
    if (tile.rows < 1 || tile.rows > setting.tile.max_rows || tile.first_row + tile.rows > shape.rows ||
        tile.first_column >= shape.columns) {
      return failure("a tile out of range");
    }
    const int end_column = std::min(tile.first_column + setting.tile.columns, shape.columns);
    for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
      for (int column = tile.first_column; column < end_column; ++column) {
        Owner& owner = owners.at(place(shape, tile.group, row, column));
        if (owner[0] != kUncovered) return failure("an element covered twice");
        owner = {tile.is_blank != 0 ? kBlank : tile.group, tile.first_k, tile.depth};
      }
    }
  }
  return owners == expected_owners(setting, shape) ? testing::AssertionSuccess() : failure("a wrong owner");
}

class EverySplit : public testing::TestWithParam<Split> {};
INSTANTIATE_TEST_SUITE_P(Schedule, EverySplit, testing::Values(Split::kRows, Split::kDepth, Split::kSlabs));

TEST_P(EverySplit, CoversEveryElementOnceForAllSmallSizes) {
  constexpr int kSizes = 15;
  for (int code = 0; code < kSizes * kSizes * kSizes; ++code) {
    const std::vector<int32_t> sizes = {code % kSizes, code / kSizes % kSizes, code / kSizes / kSizes};
    for (int option = 0; option < 4 * 3 * 3 * 3; ++option) {
      const TileShape tile{.max_rows = 4, .row_step = 2, .columns = 2, .band = 1 + option / 4 % 3};
      ASSERT_TRUE(covers_every_element_once({.split = GetParam(),
                                             .sizes = sizes,
                                             .spare = std::array{0, 1, 9}[option / 12 % 3],
                                             .columns = std::array{1, 4, 5}[option / 36],
                                             .tile = tile,
                                             .cumulative = option % 2 == 1 && GetParam() != Split::kSlabs,
                                             .accumulate = option / 2 % 2 == 1}));
    }
  }
}

TEST(Schedule, CoversEveryElementOnceAtTheKernelsOwnHeights) {
  for (const int32_t step : {16, 32, 64}) {
    for (int32_t size = 0; size <= 5000; ++size) {
      ASSERT_TRUE(covers_every_element_once({Split::kRows, {size}, 3, 3, {256, step, 1, 8}, true, false}));
    }
  }
}

TEST(Schedule, CoversEveryElementOfAListOfProblemsOnce) {
  std::vector<ListedShape> shapes(size_t{12} * 7);
  for (int i = 0; i < std::ssize(shapes); ++i) shapes[i] = {i % 12, i / 12, i % 3};
  const Problem problem{.shape = {Split::kSlabs, static_cast<int32_t>(shapes.size()), 11, 6, 2},
                        .shapes = shapes.data()};
  const TileShape tile_shape{4, 2, 2, 2};
  const std::vector<Tile> tiles = tiles_of<false>(problem, tile_shape);
  EXPECT_EQ(tiles.size(), max_tile_count(problem, tile_shape));
  std::vector<int> covers(shapes.size() * 11 * 6);
  for (const Tile& tile : tiles) {
    ASSERT_EQ(tile.depth, shapes[tile.group].depth);
    for (int i = 0; i < tile.rows * 2; ++i) {
      const int column = tile.first_column + i % 2;
      if (column < tile.columns)
        ++covers.at(place(problem.shape, tile.group, tile.first_row + i / 2, column));
    }
  }
  for (int i = 0; i < std::ssize(covers); ++i) {
    ASSERT_EQ(covers[i], i / 6 % 11 < shapes[i / 66].rows && i % 6 < shapes[i / 66].columns ? 1 : 0);
  }
}

// The group, first row and rows of each tile, with one column.
std::vector<std::array<int, 3>> row_tiles_of(int32_t groups, int32_t rows, const GroupSizes& sizes) {
  const Problem problem{.shape = {Split::kRows, groups, rows, 1, 1}, .sizes = sizes, .leaves_blanks = true};
  std::vector<std::array<int, 3>> found;
  for (const Tile& tile : tiles_of<false>(problem, {256, 16, 1, 4}))
    found.push_back({tile.group, tile.first_row, tile.rows});
  return found;
}

TEST(Schedule, FindsFewGroupsThroughTheirRows) {
  const std::array ends = {2, 2, 3, 5, 5, 5};
  const std::array groups = {7, 7, 300, 511, 511, 0};
  const std::vector<std::array<int, 3>> expected = {{7, 0, 2}, {300, 2, 1}, {511, 3, 2}};
  EXPECT_EQ(
      row_tiles_of(512, 6, {.data = ends.data(), .stride = 1, .cumulative = true, .groups = groups.data()}),
      expected);
}

TEST(Schedule, GivesEachIdItsOwnRowAndSkipsThoseOutOfRange) {
  const std::array<int64_t, 7> ids = {3, -1, 0, 3, 4, INT64_MAX, (int64_t{1} << 32) + 1};
  const std::vector<std::array<int, 3>> expected = {{3, 0, 1}, {0, 2, 1}, {3, 3, 1}};
  EXPECT_EQ(row_tiles_of(4, 7, {.data = ids.data(), .stride = 1, .is_int64 = true, .are_ids = true}),
            expected);
}

TEST(Schedule, CutsAGroupEvenlyAndWalksItInBands) {
  const int32_t size = 1100;
  const Problem problem{.shape = {Split::kRows, 1, size, 2, 1}, .sizes = {&size, 1, false, true}};
  std::vector<std::array<int, 3>> walk;
  for (const Tile& tile : tiles_of<false>(problem, {256, 16, 1, 4})) {
    walk.push_back({tile.first_row, tile.rows, tile.first_column});
  }
  const std::vector<std::array<int, 3>> expected = {
      {0, 224, 0},   {224, 224, 0}, {448, 224, 0}, {0, 224, 1},   {224, 224, 1},
      {448, 224, 1}, {672, 224, 0}, {896, 204, 0}, {672, 224, 1}, {896, 204, 1}};
  EXPECT_EQ(walk, expected);
}

TEST(Schedule, ReachesTheLastRowOfTheLargestExtent) {
  const auto size = static_cast<int32_t>(kMaxExtent);
  const Problem problem{.shape = {Split::kRows, 1, size, 8, 8}, .sizes = {&size, 1, false, true}};
  const TileShape tile_shape{256, 16, 256, INT32_MAX};
  const Schedule<false> schedule(problem, tile_shape);
  const Extent segment = schedule.segment(0, 0, size);
  const Tile last = schedule.tile(segment, schedule.tile_count(segment) - 1);
  EXPECT_EQ(last.first_row + last.rows, size);
}

// The GPU scans the groups in another order than the CPU.
TEST(SpanRule, ExtendsAssociativelyAndStaysInRange) {
  for (const int32_t limit : {0, 5, static_cast<int32_t>(kMaxExtent)}) {
    const std::array<int64_t, 8> values = {INT64_MIN, -1, 0, 2, 4, limit, int64_t{limit} + 1, INT64_MAX};
    for (int code = 0; code < 2 * 8 * 8 * 8; ++code) {
      const SpanRule rule{limit, code >= 512};
      const int32_t a = rule.clamp(values[code % 8]);
      const int32_t b = rule.clamp(values[code / 8 % 8]);
      const int32_t c = rule.clamp(values[code / 64 % 8]);
      const int32_t end = rule.extend(rule.extend(a, b), c);
      ASSERT_EQ(end, rule.extend(a, rule.extend(b, c)));
      ASSERT_TRUE(end >= rule.extend(a, b) && end <= limit);
    }
  }
}

}  // namespace
}  // namespace raggedmm
