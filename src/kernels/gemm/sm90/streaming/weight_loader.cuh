// The weight loader: a warp that finds a block's tiles, and brings their weights by TMA and their scales by
// cp.async. It needs nothing of the rows, and so may run ahead of the kernel that writes them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/tile_finder.cuh"
#include "kernels/gemm/sm90/streaming/config.cuh"
#include "kernels/isa/thread_copies.cuh"
#include "kernels/isa/tma.cuh"

namespace raggedmm::streaming {

// For 8-bit weights. A lane copies the scales of one feature in each strip. One-byte scales come as the
// aligned words that hold them, with zeros past a row's end.
template <class Config>
class ScaleCopier {
 public:
  RAGGEDMM_DEVICE ScaleCopier(const Product& product, const Tile& tile, int32_t first_feature)
      : product_(product),
        are_fp32_(Config::kIsFp8 || (Config::kMethod == Method::kExpandBytes &&
                                     has_fp32_scales(product.problem.right_format))) {
#pragma unroll
    for (int box = 0; box < kStrips * kHalves && Config::kHasScales; ++box) {
      rows_[box] = scales_of(product, tile, box % kHalves,
                             first_feature + box / kHalves * kStripFeatures + isa::lane_index(), are_fp32_);
    }
  }

  RAGGEDMM_DEVICE void copy(int32_t k, int32_t depth, isa::SharedAddress to) const {
    if (are_fp32_) {
      return for_each_box(to, [&](int half, const uint8_t* row, isa::SharedAddress own) {
        const int64_t stride = product_.halves[half].scales.blocks.column_stride;
        isa::copy_words<1>(own, row + static_cast<uint32_t>(k) / kFp8Block * stride * kWord, kWord);
      });
    }
    const int bits = byte_block_bits(product_.problem.right_format);
#pragma unroll 1
    for (int32_t word = 0, at = k >> bits; word < product_.scale_words;
         ++word, at += kWord, to += kScaleLineBytes) {
      const auto skew_of = [](const uint8_t* row) {
        return static_cast<int32_t>(reinterpret_cast<uintptr_t>(row) % kWord);
      };
      // A copy of a constant size takes far fewer instructions.
      if (at + kWord <= depth >> bits) {
        for_each_box(to, [&](int /*half*/, const uint8_t* row, isa::SharedAddress own) {
          isa::copy_words<1>(own, row - skew_of(row) + at, kWord);
        });
        continue;
      }
      for_each_box(to, [&](int /*half*/, const uint8_t* row, isa::SharedAddress own) {
        const int32_t bytes = std::clamp(skew_of(row) + (depth >> bits) - at, 0, int{kWord});
        isa::copy_words<1>(own, row - skew_of(row) + (bytes > 0 ? at : 0), bytes);
      });
    }
  }

 private:
  static constexpr int kWord = sizeof(uint32_t);

  template <class Visitor>
  RAGGEDMM_DEVICE void for_each_box(isa::SharedAddress line, const Visitor& visit) const {
#pragma unroll
    for (int box = 0; box < kStrips * kHalves; ++box) {
      if (box == kHalves && product_.strips == 1) break;
      const int feature = box / kHalves * kStripFeatures + isa::lane_index();
      visit(box % kHalves, rows_[box], line + (feature * kHalves + box % kHalves) * kWord);
    }
  }

  const Product& product_;
  bool are_fp32_;
  const uint8_t* rows_[kStrips * kHalves] = {};
};

template <class Config>
class WeightLoader {
 public:
  RAGGEDMM_DEVICE WeightLoader(const Params& params, Config::Shared& shared)
      : params_(params), shared_(shared), queue_(shared.queue), ring_(shared.ring, 0) {}

  RAGGEDMM_DEVICE void load(const Product& product) {
    if (!product.starts_early) isa::wait_for_previous_kernel();
    device::TileFinder<Schedule<false>> finder(product.problem, product.tile_shape, params_.error_word);
    const auto clusters = static_cast<int32_t>(isa::block_count() / Config::cluster_size(params_));
    int32_t number =
        static_cast<int32_t>(isa::block_index() / Config::cluster_size(params_)) - product.first_cluster;
    Tile tile;
    for (number += number < 0 ? clusters : 0; finder.find(number, tile); number += clusters) {
      queue_.push(tile);
      const typename Config::Passes passes(params_, product, tile);
#pragma unroll 1
      for (int32_t feature = passes.first; feature < passes.end; feature += passes.step)
        load_pass(product, tile, feature);
    }
    queue_.push(Tile{});
  }

 private:
  static RAGGEDMM_DEVICE void load_boxes(const Product& product, const Tile& tile, int32_t first_feature,
                                         int32_t k, isa::SharedAddress to, isa::Barrier& full) {
    const int32_t slab = product.problem.right.group_stride == 0 ? 0 : tile.group;
#pragma unroll
    for (int box = 0; box < kStrips * kHalves; ++box) {
      if (box == kHalves && product.strips == 1) break;
      const isa::Coordinates<3> from{pipeline::widens_4_bits(Config::kMethod) ? k >> 1 : k,
                                     first_feature + box / kHalves * kStripFeatures, slab};
      isa::load_box(to + box * kStripBytes / kHalves, &product.weights[box % kHalves], from, full,
                    product.policy);
    }
  }

  static RAGGEDMM_DEVICE auto copier_of(const Product& product, const Tile& tile, int32_t first_feature) {
    if constexpr (Config::kStagesColumns) {
      return sm90::ColumnCopier(product.staging, product.strips * kHalves, [&](int box) {
        return scale_row_of(product, tile, box % kHalves,
                            first_feature + box / kHalves * kStripFeatures + isa::lane_index());
      });
    } else {
      return ScaleCopier<Config>(product, tile, first_feature);
    }
  }

  RAGGEDMM_DEVICE void load_pass(const Product& product, const Tile& tile, int32_t first_feature) {
    const typename Config::Stage layout(product, product.strips, tile.rows);
    const auto scales = copier_of(product, tile, first_feature);
#pragma unroll 1
    for (int32_t k = 0; k < tile.depth; k += Config::kStageDepth) {
      isa::sync_warp();
      const auto stage = ring_.acquire(layout.bytes);
      const isa::SharedAddress to = isa::shared_address(shared_.pool) + stage.offset;
      if (isa::elect_one()) {
        isa::arrive_expecting(stage.full, layout.left);
        load_boxes(product, tile, first_feature, k, to, stage.full);
      }
      if constexpr (Config::kStagesColumns) {
        scales.copy(static_cast<uint32_t>(k) / Config::kStageDepth, to + layout.scales);
      } else if constexpr (Config::kHasScales) {
        scales.copy(k, tile.depth, to + layout.scales);
      }
      if constexpr (Config::kHasScales) isa::arrive_after_thread_copies(stage.full);
    }
  }

  const Params& params_;
  Config::Shared& shared_;
  Config::Queue queue_;
  Config::Ring::Producer ring_;
};

}  // namespace raggedmm::streaming
