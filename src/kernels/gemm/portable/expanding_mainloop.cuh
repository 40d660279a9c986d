// The mainloop for quantized operands. Codes cross the memory bus as they are stored, and become 16-bit in
// shared memory. INT4's scales go into those values, as do one-byte ones, which is exact; FP32 ones apply to
// each 128 elements' sum. For an input gradient a line of codes lies across the reduction, and FP32 scales go
// into the values too.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/expand.cuh"
#include "kernels/gemm/portable/mainloop.cuh"
#include "kernels/isa/math.cuh"
#include "kernels/isa/narrow_floats.cuh"

namespace raggedmm::portable {

// One operand's codes, in pieces of 16 bytes. A thread expands the pieces that it has copied itself.
template <DType kDType, int kExtent, bool kHasNibbles, bool kIsKMajor = true>
class CodeLoader {
 public:
  // `first` is the tile's first row or column.
  RAGGEDMM_DEVICE CodeLoader(const Source& source, const Scales& scales, int32_t group, int32_t first)
      : source_(source), scales_(scales), group_(group), first_(first) {}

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
        const float scale =
            is_scaled ? scales_.of_block(group_, window.first_line + line(pass), window.first_code + code)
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

  static RAGGEDMM_DEVICE int32_t own_code() { return isa::thread_index() % kPiecesInLine * kPieceCodes; }
  static RAGGEDMM_DEVICE int32_t line(int pass) {
    return (pass * kThreads + isa::thread_index()) / kPiecesInLine;
  }
  static RAGGEDMM_DEVICE uint32_t place(int pass) {
    return (pass * kThreads + isa::thread_index()) * kPieceSize;
  }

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
};

// Adds the product of the block at `k`, with whatever scales are not yet in it, and clears that.
template <class Config, bool kIsKMajor>
RAGGEDMM_DEVICE void add_scaled(const OperandScales& scales, const Tile& tile, int32_t k,
                                Sums<Config>& product, Sums<Config>& sums) {
  using Own = Sums<Config>;
  const auto scale_of = [&](const Scales& of, int32_t index) {
    return kIsKMajor && has_fp32_scales(of.format) ? of.of_block(tile.group, index, tile.first_k + k)
                                                   : of.of_group(tile.group);
  };
  float of_row[Own::kRows];
  float of_column[2 * Own::kPairs];
#pragma unroll
  for (int i = 0; i < Own::kRows; ++i)
    of_row[i] = scale_of(scales.left, tile.first_row + std::min(Own::row(i), tile.rows - 1));
#pragma unroll
  for (int j = 0; j < 2 * Own::kPairs; ++j)
    of_column[j] = scale_of(scales.right, std::min(tile.first_column + Own::column(j), tile.columns - 1));
  Own::for_each([&](int i, int j) {
    sums.at(i, j) = isa::multiply_add(product.at(i, j), of_row[i] * of_column[j], sums.at(i, j));
    product.at(i, j) = 0;
  });
}

// The tile's first `leading` codes belong to other groups.
template <class Config, bool kIsLeftFp8, bool kHasNibbles, bool kIsKMajor = true>
RAGGEDMM_DEVICE void multiply_codes(const Params& params, const Tile& tile, Sums<Config>& sums,
                                    int32_t leading = 0) {
  uint8_t* const ring = isa::shared_storage<typename Config::Shared>().bytes;
  uint8_t* const expanded = ring + Config::kRingBytes;
  const Source rows = Source::left(params.problem, tile, kIsLeftFp8 ? 1 : sizeof(uint16_t), true);
  PanelLoader<Config::kRows, true> plain_left(rows);
  const CodeLoader<Config::kDType, Config::kRows, false> left(rows, params.scales.left, tile.group,
                                                              tile.first_row);
  Source columns = Source::right(params.problem, tile, 1, kIsKMajor);
  if (kHasNibbles && !kIsKMajor) columns.start -= tile.first_column / 2;  // two columns share a byte
  const CodeLoader<Config::kDType, Config::kColumns, kHasNibbles, kIsKMajor> right(
      columns, params.scales.right, tile.group, tile.first_column);
  uint32_t written = 0;
  const auto load_stage = [&](int32_t k) {
    const isa::SharedAddress to = isa::shared_address(ring) + written;
    if (k < tile.depth) {
      kIsLeftFp8 ? left.load(to, k, tile.depth) : plain_left.load_next(to, tile.depth - k);
      right.load(to + Config::kRightOffset, k, tile.depth);
    }
    isa::commit_thread_copies();
    written = next_stage<Config>(written);
  };

  constexpr int kAhead = (Config::kStages - 1) * kLineValues;
  isa::sync_block();  // the last tile has been read
#pragma unroll 1
  for (int32_t k = 0; k < kAhead; k += kLineValues) load_stage(k);
  Sums<Config> product;
#pragma unroll 1
  for (int32_t k = 0, read = 0; k < tile.depth; k += kLineValues, read = next_stage<Config>(read)) {
    isa::wait_for_thread_copies_but<Config::kStages - 2>();
    isa::sync_block();
    load_stage(k + kAhead);
    if (leading > 0) {
      left.clear_first_codes(ring + read, leading - k);
      right.clear_first_codes(ring + read + Config::kRightOffset, leading - k);
    }
    if (kIsLeftFp8) left.template expand<false>(ring + read, expanded, k, tile.depth);
    right.template expand<kHasNibbles && !kIsLeftFp8>(ring + read + Config::kRightOffset,
                                                      expanded + Config::kRightOffset, k, tile.depth);
    isa::sync_block();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Operands<Config, true, kIsKMajor> operands;
      operands.load(isa::shared_address(kIsLeftFp8 ? expanded : ring + read),
                    isa::shared_address(expanded) + Config::kRightOffset, step);
      product.add_product(operands);
    }
    const int32_t end = k + kLineValues;
    if (end >= tile.depth ||
        (kIsKMajor && (kIsLeftFp8 || has_fp32_scales(params.scales.right.format)) && end % kFp8Block == 0))
      add_scaled<Config, kIsKMajor>(params.scales, tile, k, product, sums);
  }
}

}  // namespace raggedmm::portable
