// The loader: one thread that fills the stage ring by TMA.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/gemm/pipeline/epilogue.cuh"
#include "kernels/gemm/pipeline/layout.cuh"
#include "kernels/gemm/pipeline/listed_maps.cuh"
#include "kernels/gemm/pipeline/params.hpp"
#include "kernels/isa/thread_copies.cuh"
#include "kernels/isa/tma.cuh"

namespace raggedmm::pipeline {

template <class Config>
class Loader {
 public:
  RAGGEDMM_DEVICE Loader(const Params& params, Config::Shared& shared)
      : params_(params), shared_(shared), ring_(shared.ring, 0), maps_(params, shared) {}

  // Fills the ring with the first tile's weights while the previous kernel ends, and then waits for that.
  RAGGEDMM_DEVICE void start_early(const Tile& tile) {
    const uint32_t stage_bytes = Config::stage_bytes(tile.rows);
    const int32_t stages =
        tile.rows == 0 ? 0 : std::min<int32_t>(Config::block_count(tile), Config::kPoolBytes / stage_bytes);
    const Strips strips = strips_of(tile);
#pragma unroll 1
    for (; early_stages_ < stages; ++early_stages_) {
      load_strips(strips, early_stages_ * kBlockDepth,
                  isa::shared_address(shared_.pool) + early_stages_ * stage_bytes,
                  shared_.ring.slots[early_stages_].full);
    }
    isa::wait_for_previous_kernel();
    isa::let_next_kernel_launch();
  }

  RAGGEDMM_DEVICE void load(const Tile& tile) {
    const int32_t blocks = Config::block_count(tile);
    const int32_t lookahead = lookahead_of(tile);
    if (blocks <= lookahead) isa::arrive(shared_.tile_wanted);
    maps_.next();
    const Strips strips = strips_of(tile);
    const Rows rows = rows_of(tile);
    const uint32_t loaded_bytes = strip_boxes(strips) * Config::kStripBoxBytes +
                                  Config::kLeftPanels * rows.boxes * Config::kLeftBoxBytes;

    int32_t k =
        Config::kHasRaggedCodes ? tile.first_k - Config::leading_codes(tile) : -Config::leading_zeros(tile);
#pragma unroll 1
    for (int32_t blocks_left = blocks; blocks_left > 0; --blocks_left, k += Config::kStageDepth) {
      const auto stage = ring_.acquire(Config::bytes_with_scales(params_, tile.rows));
      const isa::SharedAddress to = isa::shared_address(shared_.pool) + stage.offset;
      isa::arrive_expecting(stage.full, loaded_bytes);
      if (Config::kMayStartEarly && early_stages_ > 0) {
        --early_stages_;
      } else if constexpr (Config::kLoadsStrips) {
        load_strips(strips, k, to, stage.full);
      }
      load_rows(rows, k, to + Config::kLeftOffset, stage.full);
      isa::arrive(shared_.tile_wanted, blocks_left == lookahead + 1);
    }
    if constexpr (Config::kTakesLowRank) load_low_rank(tile, strips);
    if ((Config::kCanLoadOld || Config::kFetchesOld) && params_.problem.accumulate &&
        is_by_tma(params_.store_path))
      params_.store_path == StorePath::k16Bit ? load_old_output<false>(tile, strips)
                                              : load_old_output<true>(tile, strips);
  }

 private:
  // What a tile's loads need is worked out once. Among busy consumers an instruction takes this thread about
  // seven clocks, so a hundred of them for each stage would starve the tensor cores.
  struct Strips {
    const TensorMap* map;
    int32_t columns[kStrips];
    int32_t slab, count;
  };
  struct Rows {
    const TensorMap* map;
    int32_t first, slab;
    uint32_t boxes;
  };

  static RAGGEDMM_DEVICE int32_t strip_boxes(const Strips& strips) {
    if constexpr (!Config::kLoadsStrips) return 0;
    return Config::kExpandsAcross ? std::min(strips.count, 1) : strips.count;
  }

  static RAGGEDMM_DEVICE int32_t first_own_row(const Tile& tile) {
    return tile.first_row +
           (Config::kSplitsRows ? Config::Cluster::rank() * Config::rows_in_block(tile.rows) : 0);
  }

  // The next tile is drawn this many blocks before it is needed: soon enough to hide the draw, and late
  // enough that it goes to the cluster that will be free first.
  [[nodiscard]] RAGGEDMM_DEVICE int32_t lookahead_of(const Tile& tile) const {
    // Each phase of a barrier must be waited for, so none arrives in a block that draws no tiles.
    if (params_.tile_counter == nullptr || Config::Cluster::rank() != 0) return -1;
    const bool is_short = tile.rows <= 64;
    // With lists its maps must be prepared too, which takes longest while short tiles keep the memory bus
    // full.
    if (params_.map_slots != nullptr) return is_short ? 32 : 16;
    if (Config::kIsQuantized && is_short) return 12;  // and so must its first scales
    return Config::kMethod == Method::kTallFp8 ? 6 : 3;
  }

  template <Major kMajor>
  static RAGGEDMM_DEVICE isa::Coordinates<3> box_at(int32_t row_or_column, int32_t k, int32_t slab) {
    if constexpr (kMajor == Major::kK) return {k, row_or_column, slab};
    return {row_or_column, k, slab};
  }

  static RAGGEDMM_DEVICE int32_t last_coordinate(const Matrix& operand, const Tile& tile) {
    if constexpr (Config::kRaggedDepth) return Config::kHasRaggedCodes ? 0 : tile.first_k;
    return Config::slab_in(operand, tile);
  }

  [[nodiscard]] RAGGEDMM_DEVICE Strips strips_of(const Tile& tile) const {
    const Problem& problem = params_.problem;
    const int32_t first = Config::strip_column(problem, tile, 0);
    const int32_t second = Config::strip_column(problem, tile, 1);
    return {maps_.right(),
            {first, second},
            last_coordinate(problem.right, tile),
            (first < tile.columns ? 1 : 0) + (second < tile.columns ? 1 : 0)};
  }

  // Rows past the tile's end are loaded with the rest of their box. They only reach sums that are dropped.
  [[nodiscard]] RAGGEDMM_DEVICE Rows rows_of(const Tile& tile) const {
    const Matrix& left = params_.problem.left;
    return {maps_.left(), Config::kCanGather && left.row_stride == 0 ? 0 : first_own_row(tile),
            last_coordinate(left, tile), Config::gathers(params_) ? 0 : Config::left_boxes(tile.rows)};
  }

  template <bool kIsLowRank = false>
  RAGGEDMM_DEVICE void load_strips(const Strips& strips, int32_t k, isa::SharedAddress to,
                                   isa::Barrier& full) const {
    constexpr int kStripBytes = kIsLowRank ? Config::kPlainStripBytes : Config::kStripBytes;
    constexpr bool kHasNibbles = Config::kRightHasNibbles && !kIsLowRank;
    constexpr int kColumnShift = kHasNibbles && Config::kExpandsAcross ? 1 : 0;
    if constexpr (kHasNibbles && !Config::kExpandsAcross) k >>= 1;
#pragma unroll
    for (int strip = 0; strip < (kIsLowRank ? kStrips : Config::kStripBoxes); ++strip) {
      if (strip >= strips.count) break;
      // The map of `up` is the next one, in a set of slots as in the params.
      isa::load_box(to + strip * kStripBytes, strips.map + (Config::has_up(params_.problem) ? strip : 0),
                    box_at<Config::kRight>(strips.columns[strip] >> kColumnShift, k, strips.slab), full,
                    params_.right_policy);
    }
  }

  // Blocks that need the same rows take turns, and each box goes to all of them.
  template <int kPanels = Config::kLeftPanels>
  RAGGEDMM_DEVICE void load_rows(const Rows& rows, int32_t k, isa::SharedAddress to,
                                 isa::Barrier& full) const {
    if constexpr (Config::kLeftHasNibbles) k >>= 1;
    constexpr int kSharers = Config::kSplitsRows ? 1 : Config::kClusterSize;
    constexpr auto kRounds = ceil_div<uint32_t>(Config::left_boxes(Config::kMaxRows), kSharers);
    constexpr int kUnrolled = Config::kIsQuantized ? kRounds : 1;  // the others have no registers for it
#pragma unroll kUnrolled
    for (uint32_t round = 0; round < kRounds; ++round) {
      const uint32_t box = round * kSharers + device::Cluster<kSharers>::rank();
      if (box >= rows.boxes) break;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const isa::SharedAddress own = to + (panel * rows.boxes + box) * Config::kLeftBoxBytes;
        const auto from = box_at<Config::kLeft>(rows.first + box * Config::kLeftBoxRows,
                                                k + panel * kBlockDepth, rows.slab);
        if constexpr (kSharers == 1) {
          isa::load_box(own, rows.map, from, full, params_.left_policy);
        } else {
          isa::multicast_box(own, rows.map, from, full, params_.left_policy, (1 << kSharers) - 1);
        }
      }
    }
  }

  RAGGEDMM_DEVICE void load_low_rank(const Tile& tile, Strips strips) {
    const Rows rows{constant_map(params_, kLowRankLeftMap), first_own_row(tile), 0,
                    Config::left_boxes(tile.rows)};
    strips.map = constant_map(params_, kLowRankRightMap);
    strips.slab = tile.group;
#pragma unroll 1
    for (int32_t k = 0; k < Config::rank_in(params_, tile); k += kBlockDepth) {
      const auto stage = ring_.acquire(Config::low_rank_stage_bytes(tile.rows));
      const isa::SharedAddress to = isa::shared_address(shared_.pool) + stage.offset;
      isa::arrive_expecting(stage.full,
                            strips.count * Config::kPlainStripBytes + rows.boxes * Config::kLeftBoxBytes);
      load_strips<true>(strips, k, to, stage.full);
      load_rows<1>(rows, k, to + kStrips * Config::kPlainStripBytes, stage.full);
    }
  }

  // Calls visit(its place in a stage, its coordinates) for each box of the next old values. Their map clips
  // as a store's does, so another group's rows are never read.
  template <bool kIsFp32, class Visitor>
  static RAGGEDMM_DEVICE void for_each_old_box(const Strip& rest, const Strips& strips,
                                               const Visitor& visit) {
    constexpr int kBoxes = kIsFp32 ? 2 : 1;
#pragma unroll
    for (int box = 0; box < kStrips * kBoxes; ++box) {
      if (box / kBoxes >= strips.count) break;
      visit(box * kOldStripBytes / kBoxes,
            rest.clipped(strips.columns[box / kBoxes] + box % kBoxes * kStripColumns / 2));
    }
  }

  // L2 starts on the whole tile at once, which the ring has no room for. TMA's own sums gain from that too.
  template <bool kIsFp32>
  RAGGEDMM_DEVICE void load_old_output(const Tile& tile, const Strips& strips) {
    constexpr int kRows = old_rows_in_stage(kIsFp32);
    const Strip all{maps_.old(), Config::slab_in(params_.problem.out, tile), 0, tile.first_row, tile.rows};
#pragma unroll 1
    for (Strip rest = all; rest.rows > 0; rest.drop_rows(kRows)) {
      for_each_old_box<kIsFp32>(rest, strips, [&](uint32_t /*place*/, isa::Coordinates<5> from) {
        isa::prefetch_box(rest.map, from);
      });
    }
    if (!params_.loads_old_output) return;
#pragma unroll 1
    for (Strip rest = all; rest.rows > 0; rest.drop_rows(kRows)) {
      const auto stage = ring_.acquire(kStrips * kOldStripBytes);
      const isa::SharedAddress to = isa::shared_address(shared_.pool) + stage.offset;
      isa::arrive_expecting(stage.full, strips.count * kOldStripBytes);
      for_each_old_box<kIsFp32>(rest, strips, [&](uint32_t place, isa::Coordinates<5> from) {
        isa::load_clipped_box(to + place, rest.map, from, stage.full, params_.out_policy);
      });
    }
  }

  const Params& params_;
  Config::Shared& shared_;
  Config::Ring::Producer ring_;
  TileMaps<Config> maps_;
  int32_t early_stages_ = 0;  // whose strips are already on their way
};

template <class Config>
RAGGEDMM_DEVICE void load_tiles(const Params& params, typename Config::Shared& shared) {
  typename Config::Queue queue(shared.queue);
  Loader<Config> loader(params, shared);
  Tile tile = queue.pop_as_thread();
  if (Config::starts_early(params)) loader.start_early(tile);
  for (; tile.rows > 0; tile = queue.pop_as_thread()) loader.load(tile);
}

// For a warp that loads what TMA cannot.
template <class Config, class Copier>
RAGGEDMM_DEVICE void copy_for_tiles(typename Config::Shared& shared, Copier copier) {
  typename Config::Queue queue(shared.queue);
  for (Tile tile = queue.pop_as_warp(); tile.rows > 0; tile = queue.pop_as_warp()) copier.load(tile);
  isa::wait_for_thread_copies();  // shared memory must outlive them
}

// For such a warp that shares the loader's stages. TMA alone fills those of a low-rank term.
template <class Config>
RAGGEDMM_DEVICE void pass_low_rank_stages(const Params& params, const Tile& tile,
                                          typename Config::Ring::Producer& ring) {
#pragma unroll 1
  for (int32_t k = 0; k < Config::rank_in(params, tile); k += kBlockDepth) {
    isa::sync_warp();
    isa::arrive(ring.acquire(Config::low_rank_stage_bytes(tile.rows)).full);
  }
}

template <class Config>
RAGGEDMM_DEVICE void prefetch_maps(const Params& params) {
  if (params.problem.shape.depth > 0) {
    if (!Config::gathers(params)) isa::prefetch(&params.left);
    if constexpr (Config::kLoadsStrips) isa::prefetch(&params.right);
  }
  if constexpr (Config::kFusion == Fusion::kNone) {
    if (is_by_tma(params.store_path)) isa::prefetch(&params.out);
  } else if constexpr (Config::kLoadsStrips) {
    if (Config::has_up(params.problem)) isa::prefetch(&params.up);
  }
}

}  // namespace raggedmm::pipeline
