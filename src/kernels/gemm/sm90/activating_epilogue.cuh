// The epilogue of a fused FP8 product. It applies the activation, and writes it as values or as fp8_1x128. It
// rounds where the separate kernels do. A scale's 128 features lie in four lanes of this block, and in the
// same four of the cluster's other block.
//
//   | Gate and up | A block's 64 features are            | Of every 8, lane q of four has |
//   |-------------|--------------------------------------|--------------------------------|
//   | two strips  | those strips' columns                | 2q and 2q + 1                  |
//   | interleaved | 32 from each strip, which lie apart  | q and q + 4                    |
#pragma once

#include <cstdint>

#include "kernels/device/activation.cuh"
#include "kernels/device/encode.cuh"
#include "kernels/device/scan.cuh"
#include "kernels/gemm/sm90/tall_epilogue.cuh"

namespace raggedmm::sm90 {

template <class Config>
class ActivatingEpilogue {
 public:
  RAGGEDMM_DEVICE ActivatingEpilogue(const Params& params, Config::Shared& shared, int warp)
      : params_(params),
        box_(shared.staging[0][0] + warp * kWarpBoxBytes),
        exchange_(shared.exchange, warp),
        warp_(warp) {}

  RAGGEDMM_DEVICE void accept(const Tile& tile, TallSums& sums) {
    const ActivationStep& step = params_.step;
    scale_columns<Config>(params_, tile, sums);
    add_bias<Config>(params_, tile, sums);
    Words strips[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) round_strip(sums, strip, strips[strip]);
    if (step.pre.gate.data != nullptr)
      store_strips(tile, strips, step.pre.gate, params_.problem.has_up ? step.pre.up : step.pre.gate);

    if (is_interleaved()) separate(tile, strips);
    activate(strips);
    if (params_.out_scales.data != nullptr) {
      quantize(tile, strips[0]);
    } else if (step.activation.is_gated()) {
      store_features<uint16_t>(tile, strips[0], step.activations,
                               [&](Octet own) { return is_interleaved() ? by_halves(own) : own; });
    } else {
      store_strips(tile, strips, step.activations, step.activations);
    }
  }

  RAGGEDMM_DEVICE void send_staged() const {}
  RAGGEDMM_DEVICE void drain() const {}

 private:
  using Octet = device::Octet<Config::kDType>;
  // For each 8 columns, a word of the thread's upper row and one of its lower.
  static constexpr int kWords = kSumsInStrip / 2;
  using Words = uint32_t[kWords];
  static constexpr int kOctets = kSumsInStrip / kOctet;

  [[nodiscard]] RAGGEDMM_DEVICE bool is_interleaved() const {
    return !params_.problem.has_up && params_.step.activation.is_gated();
  }
  [[nodiscard]] RAGGEDMM_DEVICE int32_t column_of(const Tile& tile, int strip) const {
    return Config::strip_column(params_.problem, tile, strip);
  }
  static RAGGEDMM_DEVICE Octet octet_of(const Words& words, int index) {
    const int first = 4 * index;
    const uint32_t* own = &words[first];
    return {{own[0], own[1], own[2], own[3]}};
  }

  // Leaves the gates in the first strip. A strip past the edge was never loaded, and must not reach a scale.
  RAGGEDMM_DEVICE void separate(const Tile& tile, Words (&strips)[kStrips]) const {
    const bool has_second = column_of(tile, 1) < tile.columns;
    Words separated[kStrips];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int strip = i / (kWords / kStrips);
      const uint32_t* from = &strips[strip][i % (kWords / kStrips) / 2 * 4 + i % 2];
      const bool is_inside = strip == 0 || has_second;
      separated[0][i] = is_inside ? isa::low_halves(from[0], from[2]) : 0;
      separated[1][i] = is_inside ? isa::high_halves(from[0], from[2]) : 0;
    }
#pragma unroll
    for (int i = 0; i < kStrips * kWords; ++i)
      strips[i / kWords][i % kWords] = separated[i / kWords][i % kWords];
  }

  // In place. With a gate, only the first strip has results.
  RAGGEDMM_DEVICE void activate(Words (&strips)[kStrips]) const {
    with_formula(params_.step.activation.formula, [&](auto formula) {
      constexpr Formula kFormula = decltype(formula)::value;
#pragma unroll
      for (int i = 0; i < (kFormula.is_gated ? 1 : kStrips) * kOctets; ++i) {
        Words& own = strips[i / kOctets];
        const Octet result = device::activate_octet<kFormula, Config::kDType>(
            params_.step.activation, {octet_of(own, i % kOctets), octet_of(strips[1], i % kOctets)});
#pragma unroll
        for (int word = 0; word < 4; ++word) own[i % kOctets * 4 + word] = result.words[word];
      }
    });
  }

  RAGGEDMM_DEVICE void quantize(const Tile& tile, const Words& values) {
    // Values 0, 1, 4 and 5 of each octet are in the thread's upper row, and the others in its lower one.
    const auto value = [&](int half, int i, int j) {
      return octet_of(values, i)[j / 2 * 4 + 2 * half + j % 2];
    };

    float largest[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i)
        largest[half] = isa::max_or_nan(largest[half], std::fabs(value(half, i / 4, i % 4)));
      largest[half] = device::largest_over_lanes<4>(largest[half]);
    }
    if (tile.first_column + kStripColumns < tile.columns) exchange_.take_larger(largest);

    const bool writes_scales = Config::Cluster::rank() == 0 && isa::lane_index() % 4 == 0;
    const int32_t block = tile.first_column / kFp8Block >> (params_.problem.has_up ? 0 : 1);
    uint32_t codes[2 * kOctets];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const BlockScale<Format::kFp8Block1x128> scale(largest[half], params_.out_rounding);
#pragma unroll
      for (int i = 0; i < kOctets; ++i)
        codes[2 * i + half] = device::encode_word(scale, [&](int j) { return value(half, i, j); });
      const Matrix& scales = params_.out_scales;
      const int32_t row = warp_ * kWarpRows + isa::lane_index() / 4 + 8 * half;
      if (writes_scales && row < tile.rows)
        static_cast<uint32_t*>(scales.data)[scales.offset(0, tile.first_row + row, block)] = scale.bits();
    }
    store_features<uint8_t>(tile, codes, params_.problem.out, [&](Octet own) {
      return params_.problem.has_up ? by_halves(own) : by_bytes(own);
    });
  }

  // These two put a piece in order, whose word q has parts q and q + 4, or q, q + 4, q + 8 and q + 12.
  static RAGGEDMM_DEVICE Octet by_halves(const Octet& piece) {
    const uint32_t* from = piece.words;
    return {isa::low_halves(from[0], from[1]), isa::low_halves(from[2], from[3]),
            isa::high_halves(from[0], from[1]), isa::high_halves(from[2], from[3])};
  }
  static RAGGEDMM_DEVICE Octet by_bytes(const Octet& piece) {
    constexpr uint32_t kEven = 0x6420;
    constexpr uint32_t kOdd = 0x7531;
    const Octet halves = by_halves(piece);
    const uint32_t* from = halves.words;
    return {isa::permute_bytes(from[0], from[1], kEven), isa::permute_bytes(from[0], from[1], kOdd),
            isa::permute_bytes(from[2], from[3], kEven), isa::permute_bytes(from[2], from[3], kOdd)};
  }

  // Where this lane's piece starts, among the 64 elements of a line.
  template <class Element>
  static RAGGEDMM_DEVICE int32_t own_element() {
    return isa::lane_index() * int{sizeof(Octet) / sizeof(Element)} % kStripColumns;
  }

  RAGGEDMM_DEVICE void store_strips(const Tile& tile, const Words (&strips)[kStrips], const Matrix& first,
                                    const Matrix& second) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int32_t column = column_of(tile, strip) + own_element<uint16_t>();
      store<uint16_t>(tile, strips[strip], strip == 0 ? first : second, column, column < tile.columns,
                      [](Octet own) { return own; });
    }
  }

  template <class Element, int kCount, class Change>
  RAGGEDMM_DEVICE void store_features(const Tile& tile, const uint32_t (&words)[kCount], const Matrix& to,
                                      const Change& change) const {
    constexpr int kInStrip = kStripColumns / 2;
    const int32_t own = own_element<Element>();
    const int32_t feature = params_.problem.has_up ? column_of(tile, 0) + own
                                                   : column_of(tile, own / kInStrip) / 2 + own % kInStrip;
    store<Element>(tile, words, to, feature, feature < params_.step.features, change);
  }

  // Through the box, so that each lane writes change(16 bytes) at its own column.
  template <class Element, int kCount, class Change>
  RAGGEDMM_DEVICE void store(const Tile& tile, const uint32_t (&words)[kCount], const Matrix& to,
                             int32_t column, bool is_inside, const Change& change) const {
    isa::sync_warp();
    stage_box(isa::shared_address(box_), words);
    isa::sync_warp();
    constexpr int kPiecesInLine = kCount / 2;
    constexpr int kStep = isa::kWarpSize / kPiecesInLine;
    const int32_t line = isa::lane_index() / kPiecesInLine;
    Octet pieces[kWarpRows / kStep];
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kStep) {
      pieces[row / kStep] = change(reinterpret_cast<const Octet&>(
          box_[swizzled(line + row, own_element<Element>() * sizeof(Element))]));
    }
    const int32_t first = warp_ * kWarpRows + line;
    const int32_t rows = is_inside ? tile.rows - first : 0;
    Element* place = static_cast<Element*>(to.data) + (tile.first_row + first) * to.row_stride + column;
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kStep, place += kStep * to.row_stride)
      isa::store_if(row < rows, place, pieces[row / kStep].words);
  }

  const Params& params_;
  uint8_t* box_;
  Config::Exchange exchange_;
  int32_t warp_;
};

}  // namespace raggedmm::sm90
