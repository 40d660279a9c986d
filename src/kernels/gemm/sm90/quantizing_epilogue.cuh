// The epilogue of a fused FP8 product. It applies the activation, and writes it as fp8_1x128. It rounds where
// the separate kernels do. A scale's 128 features lie in four lanes of this block, and in the same four of
// the cluster's other block.
#pragma once

#include <cstdint>

#include "kernels/device/activation.cuh"
#include "kernels/device/encode.cuh"
#include "kernels/device/scan.cuh"
#include "kernels/gemm/sm90/tall_epilogue.cuh"

namespace raggedmm::sm90 {

template <class Config>
class QuantizingEpilogue {
 public:
  RAGGEDMM_DEVICE QuantizingEpilogue(const Params& params, Config::Shared& shared, int warp)
      : params_(params),
        box_(shared.staging[0][0] + warp * kWarpBoxBytes),
        exchange_(shared.exchange, warp),
        warp_(warp) {}

  RAGGEDMM_DEVICE void accept(const Tile& tile, const TallSums& sums) {
    const int32_t rows = tile.rows - warp_ * kWarpRows;
    const int64_t first_row = tile.first_row + warp_ * kWarpRows;
    const int32_t first_column = Config::strip_column(params_.problem, tile, 0);
    uint32_t pre[kStrips][kSumsInStrip / 2];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) round_strip(sums, strip, pre[strip]);
    if (const Halves& kept = params_.step.pre; kept.gate.data != nullptr) {
      store_values(pre[0], kept.gate, first_row, rows, first_column);
      store_values(pre[1], kept.up, first_row, rows, first_column);
    }

    Octet values[kOctets];
    with_formula<true>(params_.step.activation.formula, [&](auto formula) {
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const auto of_strip = [&](int strip) {
          const int first = 4 * i;
          const uint32_t* words = &pre[strip][first];
          return Octet{{words[0], words[1], words[2], words[3]}};
        };
        values[i] = device::activate_octet<decltype(formula)::value, Config::kDType>(
            params_.step.activation, {of_strip(0), of_strip(1)});
      }
    });
    // Values 0, 1, 4 and 5 of each octet are in the thread's upper row, and the others in its lower one.
    const auto value = [&](int half, int i, int j) { return values[i][j / 2 * 4 + 2 * half + j % 2]; };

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
    uint32_t words[2 * kOctets];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const BlockScale<Format::kFp8Block1x128> scale(largest[half], params_.out_rounding);
#pragma unroll
      for (int i = 0; i < kOctets; ++i)
        words[2 * i + half] = device::encode_word(scale, [&](int j) { return value(half, i, j); });
      const Matrix& scales = params_.out_scales;
      if (const int32_t row = isa::lane_index() / 4 + 8 * half; writes_scales && row < rows)
        static_cast<uint32_t*>(
            scales.data)[scales.offset(0, first_row + row, tile.first_column / kFp8Block)] = scale.bits();
    }
    stage(words);
    store_codes(first_row, rows, first_column);
  }

  RAGGEDMM_DEVICE void send_staged() const {}
  RAGGEDMM_DEVICE void drain() const {}

 private:
  using Octet = device::Octet<Config::kDType>;
  static constexpr int kOctets = kSumsInStrip / kOctet;

  template <int kCount>
  RAGGEDMM_DEVICE void stage(const uint32_t (&words)[kCount]) const {
    isa::sync_warp();
    stage_box(isa::shared_address(box_), words);
    isa::sync_warp();
  }

  // Writes change(each piece of 16 bytes) in the box's lines.
  template <int kPiecesInLine, class Change>
  RAGGEDMM_DEVICE void store(uint8_t* corner, int64_t pitch, int32_t rows, const Change& change) const {
    constexpr int kStep = isa::kWarpSize / kPiecesInLine;
    const int32_t first = isa::lane_index() / kPiecesInLine;
    const int32_t byte = isa::lane_index() % kPiecesInLine * int{sizeof(Octet)};
    Octet pieces[kWarpRows / kStep];
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kStep)
      pieces[row / kStep] = change(reinterpret_cast<const Octet&>(box_[swizzled(first + row, byte)]));
    corner += first * pitch + byte;
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kStep, corner += kStep * pitch)
      isa::store_if(first + row < rows, corner, pieces[row / kStep].words);
  }

  RAGGEDMM_DEVICE void store_values(const uint32_t (&words)[kSumsInStrip / 2], const Matrix& to,
                                    int64_t first_row, int32_t rows, int32_t first_column) const {
    stage(words);
    uint16_t* corner = static_cast<uint16_t*>(to.data) + first_row * to.row_stride + first_column;
    store<kStripColumns / kOctet>(reinterpret_cast<uint8_t*>(corner), to.row_stride * int{sizeof(uint16_t)},
                                  rows, [](Octet own) { return own; });
  }

  // A staged word has two codes from the first half of its 16, and two from the second. The strip is whole.
  RAGGEDMM_DEVICE void store_codes(int64_t first_row, int32_t rows, int32_t first_column) const {
    const Matrix& out = params_.problem.out;
    uint8_t* corner = static_cast<uint8_t*>(out.data) + first_row * out.row_stride + first_column;
    store<kStripColumns / sizeof(Octet)>(corner, out.row_stride, rows, [](Octet own) {
      const uint32_t* from = own.words;
      return Octet{isa::low_halves(from[0], from[1]), isa::low_halves(from[2], from[3]),
                   isa::high_halves(from[0], from[1]), isa::high_halves(from[2], from[3])};
    });
  }

  const Params& params_;
  uint8_t* box_;
  Config::Exchange exchange_;
  int32_t warp_;
};

}  // namespace raggedmm::sm90
