// Tensor maps for lists, in which every group has its own tensors.
//
// An update takes longer than the ring can cover, so a spare warp does it, ahead of the loader. Each tile
// gets the next of kMapSets sets of slots. The queue holds so few tiles that, when a set comes round again,
// its old tile's loads have been multiplied and its stores drained.
#pragma once

#include <cstdint>

#include "kernels/device/pipeline_state.cuh"
#include "kernels/gemm/pipeline/layout.cuh"
#include "kernels/gemm/pipeline/params.hpp"
#include "kernels/isa/thread_copies.cuh"
#include "kernels/isa/tma.cuh"
#include "raggedmm/tensor_map.cuh"

namespace raggedmm::pipeline {

// In the order of the params. No kernel has both `out` and `up`.
enum Role : int { kLeftMap, kRightMap, kOutMap, kOldMap, kLowRankLeftMap, kLowRankRightMap };
inline constexpr Role kUpMap = kOutMap;
using MapSlots = tma::Slots<kMapSets * kMapsInSet>;

// The pin has the address worked out where it is used: the loader has no registers to keep them all.
RAGGEDMM_DEVICE const TensorMap* constant_map(const Params& params, Role role) {
  const auto* first = reinterpret_cast<const uint8_t*>(&params.left);
  isa::pin(first);
  return reinterpret_cast<const TensorMap*>(first) + role;
}

// The maps of the current tile, for the loader or for a consumer warp.
template <class Config>
class TileMaps {
 public:
  RAGGEDMM_DEVICE TileMaps(const Params& params, Config::Shared& shared) : params_(params), shared_(shared) {}

  // Once for each tile, before its maps are used.
  RAGGEDMM_DEVICE void next() {
    ++state_.count;
    if (params_.map_slots != nullptr) isa::wait(shared_.maps_ready[state_.slot()], state_.parity());
  }

  [[nodiscard]] RAGGEDMM_DEVICE const TensorMap* left() const { return pick(kLeftMap, params_.problem.left); }
  [[nodiscard]] RAGGEDMM_DEVICE const TensorMap* right() const {
    return pick(kRightMap, params_.problem.right);
  }
  [[nodiscard]] RAGGEDMM_DEVICE const TensorMap* out() const { return pick(kOutMap, params_.problem.out); }
  // Only a weight gradient adds to a list. It lists no operand, so the slot of `left` is free.
  [[nodiscard]] RAGGEDMM_DEVICE const TensorMap* old() const {
    const bool is_listed = Config::kRaggedDepth && params_.problem.out.list != nullptr;
    return is_listed ? pick(kLeftMap, params_.problem.out) : constant_map(params_, kOldMap);
  }

 private:
  [[nodiscard]] RAGGEDMM_DEVICE const TensorMap* pick(Role role, const Matrix& matrix) const {
    if (matrix.list == nullptr) return constant_map(params_, role);
    return reinterpret_cast<const TensorMap*>(
        MapSlots{params_.map_slots}.own(static_cast<int>(state_.slot()) * kMapsInSet + role));
  }

  const Params& params_;
  Config::Shared& shared_;
  device::PipelineState<kMapSets> state_{~0U};
};

// One lane for each slot.
template <class Config>
class MapUpdater {
 public:
  static_assert(kMapSets * kMapsInSet <= isa::kWarpSize && kMapSets >= Config::Queue::kSlots + 2);

  RAGGEDMM_DEVICE MapUpdater(const Params& params, Config::Shared& shared)
      : params_(params), shared_(shared), queue_(shared.queue) {}

  // By the whole warp. False at the end of the queue.
  RAGGEDMM_DEVICE bool serve_next_tile() {
    const Tile tile = queue_.pop_as_warp();
    if (tile.rows == 0) return false;
    if (isa::lane_index() / kMapsInSet == static_cast<int>(set_.slot())) prepare(tile);
    isa::sync_warp();
    isa::arrive(shared_.maps_ready[set_.slot()], isa::lane_index() == 0);
    ++set_.count;
    return true;
  }

 private:
  RAGGEDMM_DEVICE void prepare(const Tile& tile) {
    const int role = isa::lane_index() % kMapsInSet;
    if constexpr (Config::kRaggedDepth) {
      if (role == kOutMap || (role == kLeftMap && params_.problem.accumulate))
        prepare_out(tile, role == kOutMap ? params_.out : params_.old);
    } else if (role == kOutMap && !Config::has_up(params_.problem)) {
      if constexpr (!Config::kIsQuantized) prepare_out(tile, params_.out);  // which lists only its weights
    } else if (Config::kLoadsStrips && tile.depth > 0 && !(Config::kIsQuantized && role == kLeftMap)) {
      prepare_operand(tile, role);
    }
  }

  // The pitch of a single line means nothing, and may be one that TMA refuses.
  static RAGGEDMM_DEVICE uint64_t pitch_of(uint32_t lines, int64_t stride, DType dtype) {
    return lines == 1 ? kTmaAlignment : stride * size_of(dtype);
  }

  RAGGEDMM_DEVICE void prepare_operand(const Tile& tile, int role) {
    const Problem& problem = params_.problem;
    const bool is_left = !Config::kIsQuantized && role == kLeftMap;
    const Matrix& right = Config::has_up(problem) && role == kUpMap ? problem.up : problem.right;
    const Matrix& listed = is_left ? problem.left : right;
    if (listed.list == nullptr) return;
    const Matrix own = listed.of(tile.group);
    const bool is_k_major = (is_left ? Config::kLeft : Config::kRight) == Major::kK;
    const uint32_t side = is_left ? problem.rows_of(tile.group) : tile.columns;
    const uint32_t inner = (is_k_major ? tile.depth : side) / (Config::kRightHasNibbles ? 2 : 1);
    const uint32_t outer = is_k_major ? side : tile.depth;
    const int64_t stride = is_left == is_k_major ? own.row_stride : own.column_stride;
    point(is_left ? params_.left : params_.right, tma::Address{own.data}, tma::Extent<0>{inner},
          tma::Extent<1>{outer},
          tma::Stride<1>{pitch_of(outer, stride, Config::kIsQuantized ? DType::kUInt8 : Config::kDType)});
  }

  // See kClipExtent.
  RAGGEDMM_DEVICE void prepare_out(const Tile& tile, const TensorMap& pattern) {
    const Problem& problem = params_.problem;
    if (problem.out.list == nullptr || !is_by_tma(params_.store_path)) return;
    const Matrix own = problem.out.of(tile.group);
    const uint32_t rows = problem.rows_of(tile.group);
    const uint64_t pitch = pitch_of(rows, own.row_stride, problem.out_dtype);
    point(pattern, tma::Address{own.data}, tma::Extent<0>{static_cast<uint32_t>(tile.columns)},
          tma::Extent<2>{rows + 1}, tma::Stride<1>{pitch}, tma::Stride<2>{pitch},
          tma::Stride<3>{kClipWrapStride - pitch});
  }

  template <class... Fields>
  RAGGEDMM_DEVICE void point(const TensorMap& pattern, const Fields&... fields) {
    static_assert(sizeof(TensorMap) == sizeof(tma::ConstantMap));
    if (map_.get() == nullptr) {
      map_ = tma::MutableMap(reinterpret_cast<const tma::ConstantMap&>(pattern), MapSlots{params_.map_slots},
                             isa::lane_index(), fields...);
    } else {
      map_.update(fields...);
    }
    isa::prefetch(map_.get());
  }

  const Params& params_;
  Config::Shared& shared_;
  Config::Queue queue_;
  device::PipelineState<kMapSets> set_;
  tma::MutableMap map_;
};

template <class Config>
RAGGEDMM_DEVICE void update_maps(const Params& params, typename Config::Shared& shared) {
  MapUpdater<Config> updater(params, shared);
  while (updater.serve_next_tile()) {
  }
}

}  // namespace raggedmm::pipeline
