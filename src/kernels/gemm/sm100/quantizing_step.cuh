// A fused step that may write its activations in its operands' format, with the bytes that `quantize` would
// give. A block's features lie in neighbouring lanes.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/device_errors.hpp"
#include "kernels/device/encode.cuh"
#include "kernels/gemm/pipeline/fused_step.cuh"
#include "kernels/gemm/sm100/config.cuh"

namespace raggedmm::sm100 {

template <class Config, Formula kFormula>
class QuantizingStep : public FusedStep<Config, kFormula> {
  using Base = FusedStep<Config, kFormula>;

 public:
  using typename Base::Octet;

  explicit RAGGEDMM_DEVICE QuantizingStep(const Params& params) : Base(params), scales_(params.out_scales) {
    if (!has_global_scale(kFormat) || scales_.data == nullptr) return;
    global_ = given_scale(*params.out_global_scale);
    if (is_bad_global_scale(global_.scale)) isa::atomic_or(params.error_word, kBadGlobalScale);
  }

  RAGGEDMM_DEVICE void activate(const Tile& tile, int32_t line, const Octet (&pre)[kStrips]) const {
    if constexpr (!kFormula.is_gated) {
      Base::activate(tile, line, pre);
    } else {
      const Octet values = Base::gated(pre);
      if (Base::is_inside(tile, line, 0)) {
        const auto spot = Base::spot_in(tile, line);
        Base::keep(spot, pre);
        if (Base::step_.activations.data != nullptr) Base::store_gated(spot, values);
      }
      if (scales_.data == nullptr) return;
      if (Base::problem_.has_up) return write<kOctet>(tile, line, 0, values);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) write<kOctet / 2>(tile, line, strip, values);
    }
  }

 private:
  static constexpr Format kFormat = Config::kFormat;
  static constexpr int kCodesInWord = device::kCodesInWord<kFormat>;

  // A strip gave kCount of the values.
  template <int kCount>
  RAGGEDMM_DEVICE void write(const Tile& tile, int32_t line, int strip, const Octet& values) const {
    const auto value = [&](int i) { return i < kCount ? values[strip * kCount + i] : 0; };
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) largest = isa::max_or_nan(largest, std::fabs(value(i)));
    const BlockScale<kFormat> scale(device::largest_over_lanes<Config::kScaleBlock / kCount>(largest),
                                    Rounding::kDefault, global_);
    if (!Base::is_inside(tile, line, strip)) return;

    const int64_t row = tile.first_row + line;
    const uint32_t feature = Base::column_in(tile, strip) / (kOctet / kCount);
    if (feature % Config::kScaleBlock == 0)
      static_cast<uint8_t*>(scales_.data)[scales_.offset(0, row, feature / Config::kScaleBlock)] =
          scale.bits();
    using Word = std::conditional_t<(kCount < kCodesInWord), uint16_t, uint32_t>;
    const Matrix& out = Base::problem_.out;
    auto* words = reinterpret_cast<Word*>(static_cast<uint8_t*>(out.data) + row * out.row_stride +
                                          code_bytes(kFormat, feature));
#pragma unroll
    for (int first = 0; first < kCount; first += kCodesInWord)
      words[first / kCodesInWord] =
          static_cast<Word>(device::encode_word(scale, [&](int i) { return value(first + i); }));
  }

  const Matrix& scales_;
  TensorScale global_;
};

}  // namespace raggedmm::sm100
