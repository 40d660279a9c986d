// Brings a quantized operand's codes into shared memory, and expands them into a panel, with 128 threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/expand.cuh"
#include "kernels/gemm/portable/panel_loader.cuh"
#include "kernels/isa/narrow_floats.cuh"

namespace raggedmm::portable {

// One operand's codes, in pieces of 16 bytes. A thread expands the pieces that it has copied itself.
template <DType kDType, int kExtent, bool kHasNibbles, bool kIsKMajor = true>
class CodeLoader {
 public:
  // `first` is the tile's first row or column, and `skipped` the codes of a line that come before the source.
  RAGGEDMM_DEVICE CodeLoader(const Source& source, const Scales& scales, int32_t group, int32_t first,
                             int32_t skipped = 0)
      : source_(source), scales_(scales), group_(group), first_(first), skipped_(skipped) {}

  RAGGEDMM_DEVICE void load(isa::SharedAddress codes, int32_t first_k, int32_t depth) const {
    const Window window = window_at(first_k, depth);
    const int32_t bytes = std::clamp(window.codes - own_code(), 0, int{kPieceCodes}) / kCodesInByte;
    const uint8_t* from = source_.start + (kIsKMajor ? first_k / kCodesInByte : first_k * source_.pitch) +
                          own_code() / kCodesInByte;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      isa::copy_words<4>(codes + place(pass), from + line(pass) * source_.pitch,
                         line(pass) < window.lines ? bytes : 0);
    }
  }

  // Those of a stage that come before `begin`.
  RAGGEDMM_DEVICE void clear_first_codes(uint8_t* codes, int32_t begin) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll 1
      for (int32_t i = 0; i < std::min(begin - own_code(), int{kPieceCodes}); ++i) codes[place(pass) + i] = 0;
    }
  }

  template <bool kMayBeIntegers>
  RAGGEDMM_DEVICE void expand(const uint8_t* codes, uint8_t* panel, int32_t first_k, int32_t depth) const {
    const Window window = window_at(first_k, depth);
    const bool takes_scales = !kIsKMajor || !has_fp32_scales(scales_.format);
    const bool are_integers = kMayBeIntegers && (kDType == DType::kFloat16 || is_integer(scales_.format));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto piece = *reinterpret_cast<const Piece*>(codes + place(pass));
#pragma unroll
      for (int first = 0; first < kPieceCodes; first += kScaledTogether) {
        const int32_t code = own_code() + first;
        const bool is_scaled = takes_scales && line(pass) < window.lines && code < window.codes;
        const float scale = is_scaled ? scales_.of_block(group_, window.first_line + line(pass),
                                                         skipped_ + window.first_code + code)
                                      : 1;
        const float zero_point =
            are_integers && is_scaled
                ? scales_.zero_point_of(group_, window.first_line + line(pass), window.first_code + code)
                : 0;
#pragma unroll
        for (int octet = first; octet < first + kScaledTogether; octet += 8) {
          *reinterpret_cast<Piece*>(panel + place_in_panel(line(pass), own_code() + octet)) =
              are_integers ? integers_of(piece, octet, zero_point, scale) : floats_of(piece, octet, scale);
        }
      }
    }
  }

 private:
  static constexpr int kCodesInByte = kHasNibbles ? 2 : 1;
  static constexpr int kPieceCodes = kPieceSize * kCodesInByte;
  static constexpr int kPiecesInLine = (kIsKMajor ? kLineValues : kExtent) / kPieceCodes;
  static constexpr int kPasses = kExtent * kLineValues / kPieceCodes / kThreads;
  static constexpr int kScaledTogether = 16;  // the smallest block of any format

  struct alignas(kPieceSize) Piece {
    uint32_t words[4];
  };

  // Where a stage starts in the stored matrix, and how much of that is left.
  struct Window {
    int32_t first_line, first_code, lines, codes;
  };

  [[nodiscard]] RAGGEDMM_DEVICE Window window_at(int32_t k, int32_t depth) const {
    return kIsKMajor ? Window{first_, k, source_.count, depth - k}
                     : Window{k, first_, depth - k, source_.count};
  }

  static RAGGEDMM_DEVICE uint32_t place_in_panel(uint32_t line, uint32_t value) {
    return value / kLineValues * kBoxBytes + swizzled(line, value % kLineValues * sizeof(uint16_t));
  }

  static RAGGEDMM_DEVICE int32_t thread() { return isa::thread_index() & (kThreads - 1); }
  static RAGGEDMM_DEVICE int32_t own_code() { return thread() % kPiecesInLine * kPieceCodes; }
  static RAGGEDMM_DEVICE int32_t line(int pass) { return (pass * kThreads + thread()) / kPiecesInLine; }
  static RAGGEDMM_DEVICE uint32_t place(int pass) { return (pass * kThreads + thread()) * kPieceSize; }

  // Eight of a piece's codes, from `first` on, as 16-bit values.
  [[nodiscard]] RAGGEDMM_DEVICE Piece integers_of(const Piece& piece, int first, float zero_point,
                                                  float scale) const {
    Piece values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = scales_.is_prepared
                                ? piece.words[i] >> first / 2
                                : prepared_integers(piece.words[first / 8] >> 8 * i & 0xFF, 0);
      const auto value = [&](int half) {
        return (static_cast<float>(pair >> 16 * half & 15) - zero_point) * scale;
      };
      values.words[i] = isa::round_pair<kDType>(value(0), value(1));
    }
    return values;
  }

  [[nodiscard]] RAGGEDMM_DEVICE Piece floats_of(const Piece& piece, int first, float scale) const {
    return kHasNibbles && scales_.is_prepared ? values_of<true>(piece, first, scale)
                                              : values_of<false>(piece, first, scale);
  }

  template <bool kIsPrepared>
  static RAGGEDMM_DEVICE Piece values_of(const Piece& piece, int first, float scale) {
    const auto value = [&](int i) {
      if (!kHasNibbles) return from_e4m3(piece.words[i / 4 % 4] >> i % 4 * 8);
      if (!kIsPrepared) return from_e2m1(piece.words[i / 8] >> i % 8 * 4);
      const uint32_t pair = device::expand_prepared(piece.words[i / 2 % 4], i / 8);
      return float_of(i % 2 == 0 ? pair << 16 : pair & 0xFFFF'0000) * 0x1p126F;
    };
    Piece values;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values.words[i] =
          isa::round_pair<DType::kBFloat16>(value(first + 2 * i) * scale, value(first + 2 * i + 1) * scale);
    return values;
  }

  Source source_;
  const Scales& scales_;
  int32_t group_;
  int32_t first_;
  int32_t skipped_;
};

}  // namespace raggedmm::portable
