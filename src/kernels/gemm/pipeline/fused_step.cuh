// An ActivationStep on a fused product's rounded sums, with results that go straight to global memory. A
// thread takes the same octet of a line from both strips.
//
//   | A block's two strips hold   | A thread has         | It writes                     |
//   |-----------------------------|----------------------|-------------------------------|
//   | 64 of gate, the same of up  | 8 gates and their up | 8 activations                 |
//   | interleaved columns         | twice 4 of each      | twice 4                       |
//   | columns that have no gate   | twice 8              | twice 8                       |
//   | the activations' gradient   | twice 8              | for each, the step's results  |
//
// So weights are loaded as they are stored, whichever dimension is contiguous.
#pragma once

#include <cstdint>

#include "core/schedule.hpp"
#include "kernels/device/activation.cuh"
#include "kernels/gemm/pipeline/geometry.hpp"

namespace raggedmm::pipeline {

inline constexpr int kOctetsInLine = kStripColumns / kOctet;
static_assert(kStripColumns == kFeaturesInPartialSum);

RAGGEDMM_DEVICE uint32_t octet_in_line() {
  return static_cast<uint32_t>(isa::thread_index()) % kOctetsInLine;
}

// For whole warps. A line is a row of the tile.
template <class Config, Formula kFormula>
class FusedStep {
 public:
  using Octet = device::Octet<Config::kDType>;
  using Pair = device::GateUpOctets<Config::kDType>;

  template <class AnyParams>
  explicit RAGGEDMM_DEVICE FusedStep(const AnyParams& params)
      : problem_(params.problem), step_(params.step) {}

  RAGGEDMM_DEVICE void activate(const Tile& tile, int32_t line, const Octet (&pre)[kStrips]) const {
    if (!is_inside(tile, line, 0)) return;
    const Spot spot = spot_in(tile, line);
    keep(spot, pre);
    if (step_.activations.data == nullptr) return;  // an adapter's product, which is here for the gather
    if constexpr (!kIsGated) {
      *at(step_.activations, spot.row, spot.columns[0]) = activated({pre[0], {}});
      if (spot.has_second) *at(step_.activations, spot.row, spot.columns[1]) = activated({pre[1], {}});
    } else {
      store_gated(spot, gated(pre));
    }
  }

  // What the forward pass left, as it lies in memory.
  struct Saved {
    Pair pre[kStrips];
    float row_weight;
  };

  [[nodiscard]] RAGGEDMM_DEVICE Saved load_saved(const Tile& tile, int32_t line) const {
    Saved saved{.row_weight = 1};
    const uint32_t row = tile.first_row + line;
    if (line < tile.rows && step_.row_weights != nullptr) saved.row_weight = step_.row_weights[row];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if (!is_inside(tile, line, strip)) continue;
      const Places pre = places_in(step_.pre, row, column_in(tile, strip));
      saved.pre[strip].gate = *pre.first;
      if constexpr (kIsGated) saved.pre[strip].up = *pre.second;
    }
    return saved;
  }

  // Columns past the edge have sums of zero, as they were given weights of zero.
  RAGGEDMM_DEVICE void differentiate(const Tile& tile, int32_t line, const Octet (&grad)[kStrips],
                                     const Saved& saved) const {
    const uint32_t row = tile.first_row + line;
    const bool is_interleaved = kIsGated && step_.pre.are_interleaved();
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const Pair& pre = saved.pre[strip];
      const auto result = device::differentiate_octet<kFormula>(
          step_.activation, is_interleaved ? pre.separated() : pre, grad[strip], saved.row_weight);
      if (!is_inside(tile, line, strip)) continue;
      const uint32_t feature = column_in(tile, strip);
      if (step_.activations.data != nullptr) *at(step_.activations, row, feature) = result.activations;
      if (step_.partial_sums != nullptr && octet_in_line() == 0)
        step_.partial_sum_of(row, feature) = result.partial_sum;
      if (step_.grad_pre.gate.data == nullptr) continue;
      const Pair grad_pre = is_interleaved ? result.grad_pre.interleaved() : result.grad_pre;
      const Places places = places_in(step_.grad_pre, row, feature);
      *places.first = grad_pre.gate;
      if constexpr (kIsGated) *places.second = grad_pre.up;
    }
  }

 protected:
  static constexpr bool kIsGated = kFormula.is_gated;

  [[nodiscard]] RAGGEDMM_DEVICE uint32_t column_in(const Tile& tile, int strip) const {
    return Config::strip_column(problem_, tile, strip) + octet_in_line() * kOctet;
  }
  [[nodiscard]] RAGGEDMM_DEVICE bool is_inside(const Tile& tile, int32_t line, int strip) const {
    return line < tile.rows && column_in(tile, strip) < static_cast<uint32_t>(tile.columns);
  }

  // Where a thread's two octets lie in the product. The first is inside it.
  struct Spot {
    uint32_t row;
    bool has_second;
    uint32_t columns[kStrips];
  };

  [[nodiscard]] RAGGEDMM_DEVICE Spot spot_in(const Tile& tile, int32_t line) const {
    return {static_cast<uint32_t>(tile.first_row + line),
            is_inside(tile, line, 1),
            {column_in(tile, 0), column_in(tile, 1)}};
  }

  RAGGEDMM_DEVICE void keep(const Spot& spot, const Octet (&pre)[kStrips]) const {
    if (step_.pre.gate.data == nullptr) return;
    *at(step_.pre.gate, spot.row, spot.columns[0]) = pre[0];
    if (spot.has_second)
      *at(problem_.has_up ? step_.pre.up : step_.pre.gate, spot.row, spot.columns[1]) = pre[1];
  }

  [[nodiscard]] RAGGEDMM_DEVICE Octet activated(const Pair& pair) const {
    return device::activate_octet<kFormula>(step_.activation, pair);
  }
  [[nodiscard]] RAGGEDMM_DEVICE Octet gated(const Octet (&pre)[kStrips]) const {
    const Pair pair{pre[0], pre[1]};
    return activated(problem_.has_up ? pair : pair.separated());
  }

  RAGGEDMM_DEVICE void store_gated(const Spot& spot, const Octet& values) const {
    using Quad = device::Packed<Config::kDType, kOctet / 2>;
    if (problem_.has_up) {
      *at(step_.activations, spot.row, spot.columns[0]) = values;
      return;
    }
    *at<Quad>(step_.activations, spot.row, spot.columns[0] / 2) = {values.words[0], values.words[1]};
    if (spot.has_second)
      *at<Quad>(step_.activations, spot.row, spot.columns[1] / 2) = {values.words[2], values.words[3]};
  }

  // The host has checked that rows are aligned, and under 2^32 bytes apart.
  template <class Piece = Octet>
  static RAGGEDMM_DEVICE Piece* at(const Matrix& matrix, uint32_t row, uint32_t column) {
    const uint64_t offset = uint64_t{row} * static_cast<uint32_t>(matrix.row_stride) + column;
    return reinterpret_cast<Piece*>(static_cast<uint16_t*>(matrix.data) + offset);
  }

  struct Places {
    Octet *first, *second;
  };

  static RAGGEDMM_DEVICE Places places_in(const Halves& halves, uint32_t row, uint32_t feature) {
    if (!kIsGated || !halves.are_interleaved())
      return {at(halves.gate, row, feature), at(halves.up, row, feature)};
    return {at(halves.gate, row, 2 * feature), at(halves.gate, row, 2 * feature) + 1};
  }

  const Problem& problem_;
  const ActivationStep& step_;
};

}  // namespace raggedmm::pipeline
