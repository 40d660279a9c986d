// The loader: one thread that fills the stage ring by TMA.
#pragma once

#include <algorithm>
#include <cstdint>

#include "isa/tma.cuh"
#include "sm90/config.cuh"
#include "sm90/listed_maps.cuh"
#include "sm90/params.hpp"

namespace raggedmm::sm90 {

template <class Config>
class Loader {
 public:
  RAGGEDMM_DEVICE Loader(const Config::Params& params, Config::Shared& shared)
      : params_(params), shared_(shared), ring_(shared.ring, 0), maps_(params, shared) {}

  // Fills the ring with the first tile's weights while the previous kernel ends, and then waits for that.
  RAGGEDMM_DEVICE void start_early(const Tile& tile) {
    const uint32_t stage_bytes = Config::stage_bytes(tile.rows);
    const int32_t stages =
        tile.rows == 0 ? 0 : std::min<int32_t>(Config::block_count(tile), Config::kPoolBytes / stage_bytes);
#pragma unroll 1
    for (; early_stages_ < stages; ++early_stages_) {
      load_strips(tile, early_stages_ * kBlockDepth,
                  isa::shared_address(shared_.pool) + early_stages_ * stage_bytes,
                  shared_.ring.full[early_stages_]);
    }
    isa::wait_for_previous_kernel();
    isa::let_next_kernel_launch();
  }

  RAGGEDMM_DEVICE void load(const Tile& tile) {
    // Rows past the tile's end are loaded with the rest of their box. They only reach sums that are dropped.
    const uint32_t left_boxes = Config::gathers(params_) ? 0 : Config::left_boxes(tile.rows);
    const int strips = (has_strip(tile, 0) ? 1 : 0) + (has_strip(tile, 1) ? 1 : 0);
    const uint32_t loaded_bytes =
        strips * Config::kStripBytes + Config::kLeftPanels * left_boxes * Config::kLeftBoxBytes;
    const int32_t left_slab =
        Config::kRaggedDepth ? tile.first_k : Config::slab_in(params_.problem.left, tile);

    const int32_t first_row = Config::kCanGather && params_.problem.left.row_stride == 0 ? 0 : tile.first_row;

    const int32_t blocks = Config::block_count(tile);
    const int32_t lookahead = params_.map_slots == nullptr ? kLookahead : list_lookahead(tile);
    if (blocks <= lookahead) isa::arrive(shared_.tile_wanted);
    maps_.next();
    int32_t k = -Config::leading_zeros(tile);
#pragma unroll 1
    for (int32_t blocks_left = blocks; blocks_left > 0; --blocks_left, k += Config::kStageDepth) {
      const auto stage = ring_.acquire(Config::stage_bytes(tile.rows));
      const isa::SharedAddress to = isa::shared_address(shared_.pool) + stage.offset;
      isa::Barrier& full = shared_.ring.full[stage.slot];
      isa::arrive_expecting(full, loaded_bytes);
      if (!Config::kIsQuantized && early_stages_ > 0) {
        --early_stages_;
      } else {
        load_strips(tile, k, to, full);
      }
      // The blocks of a cluster take turns, and each box goes to all of them.
#pragma unroll 1
      for (uint32_t box = Config::Cluster::rank(); box < left_boxes; box += Config::kClusterSize) {
#pragma unroll
        for (int panel = 0; panel < Config::kLeftPanels; ++panel) {
          load_left(to + Config::kLeftOffset + (panel * left_boxes + box) * Config::kLeftBoxBytes,
                    box_at<Config::kLeft>(first_row + box * Config::kLeftBoxRows, k + panel * kBlockDepth,
                                          left_slab),
                    full);
        }
      }
      if (blocks_left == lookahead + 1) isa::arrive(shared_.tile_wanted);
    }
    if constexpr (Config::kHasResultStages)
      isa::arrive(shared_.ring.full[ring_.acquire(Config::result_stage_bytes(tile.rows)).slot]);
  }

 private:
  // The next tile is drawn this many blocks before it is needed: soon enough to hide the draw, and late
  // enough that it goes to the cluster that will be free first.
  static constexpr int kLookahead = 3;
  // With lists its maps must be prepared too, which takes longest while short tiles keep the memory bus full.
  static RAGGEDMM_DEVICE int list_lookahead(const Tile& tile) { return tile.rows <= 64 ? 32 : 16; }

  template <Major kMajor>
  static RAGGEDMM_DEVICE isa::Coordinates<3> box_at(int32_t row_or_column, int32_t k, int32_t slab) {
    if constexpr (kMajor == Major::kK) return {k, row_or_column, slab};
    return {row_or_column, k, slab};
  }

  [[nodiscard]] RAGGEDMM_DEVICE bool has_strip(const Tile& tile, int strip) const {
    return strip < Config::kStrips && Config::strip_column(params_.problem, tile, strip) < tile.columns;
  }

  RAGGEDMM_DEVICE void load_strips(const Tile& tile, int32_t k, isa::SharedAddress to,
                                   isa::Barrier& full) const {
    const int32_t slab = Config::kRaggedDepth ? tile.first_k : Config::slab_in(params_.problem.right, tile);
    if constexpr (Config::kMethod == Method::kExpandNibbles) k >>= 1;
#pragma unroll
    for (int strip = 0; strip < Config::kStrips; ++strip) {
      if (!has_strip(tile, strip)) continue;
      isa::load_box(to + strip * Config::kStripBytes, maps_.right(strip),
                    box_at<Config::kRight>(Config::strip_column(params_.problem, tile, strip), k, slab), full,
                    params_.right_policy);
    }
  }

  RAGGEDMM_DEVICE void load_left(isa::SharedAddress to, isa::Coordinates<3> from, isa::Barrier& full) const {
    if constexpr (Config::kClusterSize == 1) {
      isa::load_box(to, maps_.left(), from, full, params_.left_policy);
    } else {
      isa::multicast_box(to, maps_.left(), from, full, params_.left_policy, (1 << Config::kClusterSize) - 1);
    }
  }

  const Config::Params& params_;
  Config::Shared& shared_;
  Config::Ring::Producer ring_;
  TileMaps<Config> maps_;
  int32_t early_stages_ = 0;  // whose strips are already on their way
};

}  // namespace raggedmm::sm90
