// Everything that a streaming kernel knows at compile time, and how its tiles are cut.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <variant>

#include "kernels/device/stage_ring.cuh"
#include "kernels/device/swizzled.cuh"
#include "kernels/device/tile_queue.cuh"
#include "kernels/gemm/sm90/staged_columns.cuh"
#include "kernels/gemm/sm90/streaming/params.hpp"

namespace raggedmm::streaming {

using device::swizzled;

inline constexpr int kConsumerWarps = 4;
inline constexpr int kWeightLoaderWarp = kConsumerWarps;
inline constexpr int kThreads = (kConsumerWarps + 2) * isa::kWarpSize;
inline constexpr int kMaxRows = max_rows(kStrips);
inline constexpr int kMaxClusterSize = kFp8Block / kStripFeatures;
// A word of scales for each line of a stage's strips. Those of a feature's halves lie side by side.
inline constexpr int kScaleLineBytes = sizeof(uint32_t) * kStrips * kStripFeatures * kHalves;

// Eight rows' greatest activations, two in each message from each warp of the cluster. The two sets take
// turns.
struct Maxima {
  alignas(16) float of_warp[2][kMaxClusterSize * kConsumerWarps][4][4];
  isa::Barrier have_come[2];
};

template <Geometry kGeometry>
struct Config {
  static constexpr DType kDType = kGeometry.dtype;
  static constexpr Method kMethod = kGeometry.method;
  static constexpr bool kIsFp8 = kGeometry.is_fp8();
  static constexpr bool kHasScales = kMethod != Method::kPlain;
  static constexpr bool kStagesColumns = kGeometry.stages_columns();
  static constexpr int kStageDepth = kGeometry.stage_depth();
  static constexpr int kStripLineBytes = kSwizzleBytes;
  static constexpr int kLeftElementBytes = kIsFp8 ? 1 : 2;
  static constexpr int kLeftPanels = kStageDepth * kLeftElementBytes / kSwizzleBytes;
  static constexpr int kHeightStep = kIsFp8 ? 2 * kRowStep : kRowStep;

  static constexpr int kLinesToSecondColumn = kStripFeatures;

  // A stage holds the strips, each panel of `left`, the weights' scales, and those of FP8 rows.
  struct Stage {
    uint32_t left, panel_bytes, scales, left_scales, bytes;

    RAGGEDMM_DEVICE Stage(const Product& product, uint32_t strips, uint32_t rows)
        : left(strips * kStripBytes),
          panel_bytes(round_up<uint32_t>(rows, kHeightStep) * kSwizzleBytes),
          scales(left + kLeftPanels * panel_bytes),
          left_scales(scales + (kStagesColumns ? product.staging.columns_bytes() : kScaleLineBytes)),
          bytes(scales + scale_bytes(product)) {}

    static RAGGEDMM_DEVICE uint32_t scale_bytes(const Product& product) {
      if constexpr (kStagesColumns) return product.staging.bytes;
      return kHasScales ? round_up<uint32_t>(product.scale_words * kScaleLineBytes, 1024) : 0;
    }
  };

  static constexpr int kMaxSharedBytes = (228 / kBlocksPerSm - 1) * 1024;
  static constexpr int kPoolBytes = kMaxSharedBytes - 1024 - (kIsFp8 ? sizeof(Maxima::of_warp) : 0);
  using Ring = device::StageRing<kPoolBytes, 1, kConsumerWarps, 2>;
  using Queue = device::TileQueue<1>;

  struct Shared {
    uint8_t pool[kPoolBytes];
    Queue::Storage queue;
    Ring::Barriers ring;
    std::conditional_t<kIsFp8, Maxima, std::monostate> maxima;
  };

  static RAGGEDMM_DEVICE uint32_t cluster_size(const Params& params) {
    return kIsFp8 ? params.cluster_size : 1;
  }
  static RAGGEDMM_DEVICE uint32_t rank(const Params& params) {
    return isa::block_index() & (cluster_size(params) - 1);
  }

  // This block's first feature in each pass over a tile's reduction.
  struct Passes {
    int32_t step, first, end;

    RAGGEDMM_DEVICE Passes(const Params& params, const Product& product, const Tile& tile) {
      const int32_t in_block = product.strips * kStripFeatures;
      step = in_block * static_cast<int32_t>(cluster_size(params));
      first = tile.first_column + in_block * static_cast<int32_t>(rank(params));
      end = first + std::min(tile.columns - tile.first_column, product.tile_shape.columns);
    }
  };

  static_assert(kPoolBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");
  static_assert(kPoolBytes >= 2 * (kStrips * kStripBytes + kLeftPanels * kMaxRows * kSwizzleBytes +
                                   pipeline::ScaleStaging::kMaxBytes));
  static_assert(kPoolBytes < Ring::kSlots * kStripBytes);
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
};

// One past the edge has the scales of the last.
RAGGEDMM_DEVICE int32_t scale_row_number(const Product& product, const Tile& tile, int half,
                                         int32_t feature) {
  return product.halves[half].scales.first_row + std::min(feature, tile.columns - 1) * product.scale_row_step;
}

RAGGEDMM_DEVICE sm90::ScaleRow scale_row_of(const Product& product, const Tile& tile, int half,
                                            int32_t feature) {
  return sm90::ScaleRows(product.halves[half].scales, product.staging, tile.group)
      .at(scale_row_number(product, tile, half, feature));
}

// Where a feature's weights have their first scale.
RAGGEDMM_DEVICE const uint8_t* scales_of(const Product& product, const Tile& tile, int half, int32_t feature,
                                         bool are_fp32) {
  const Scales& scales = product.halves[half].scales;
  const uint32_t row = scale_row_number(product, tile, half, feature);
  const int64_t offset = scales.blocks.offset(
      tile.group, are_fp32 && has_square_blocks(scales.format) ? row / kFp8Block : row, 0);
  return static_cast<const uint8_t*>(scales.blocks.data) + offset * (are_fp32 ? sizeof(float) : 1);
}

}  // namespace raggedmm::streaming
