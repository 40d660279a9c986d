// 128 by 128 BF16 values in shared memory, which a block of threads fills by rows, and quantizes by columns.
#pragma once

#include <cstdint>

#include "kernels/device/encode.cuh"
#include "kernels/device/packed.cuh"
#include "kernels/isa/thread_copies.cuh"
#include "kernels/quantize/block_maximum.cuh"

namespace raggedmm::quantized {

using Octet = device::Packed<DType::kBFloat16, kOctet>;
using Fp8Scale = BlockScale<Format::kFp8Block1x128>;

template <int kSquares>
struct CastShared {
  uint8_t squares[kSquares][kSquareBytes];
  WarpMaxima maxima;
};

// Where a square lies among the values.
struct Corner {
  int32_t group, block, first_column, columns;
};

// In each half, the greatest magnitude or NaN, with any sign.
template <int kCount>
RAGGEDMM_DEVICE uint32_t largest_of_pairs(const uint32_t (&words)[kCount]) {
  uint32_t largest = words[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) largest = isa::larger_of_pairs<DType::kBFloat16>(largest, words[i]);
  return largest;
}

template <int kWords>
struct alignas(4 * kWords) Codes {
  uint32_t words[kWords];

  // Of value(0), value(1) and so on.
  template <class Value>
  RAGGEDMM_DEVICE Codes(const Fp8Scale& scale, const Value& value) {
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      words[word] = device::encode_word(scale, [&](int i) { return value(4 * word + i); });
  }
};

class Square {
 public:
  // A thread's own octets are the same columns of every kRowStep-th row.
  static constexpr int kLanesInRow = kFp8Block / kOctet;
  static constexpr int kRowStep = kThreads / kLanesInRow;
  static constexpr int kPasses = kFp8Block / kRowStep;
  static RAGGEDMM_DEVICE int32_t own_row(int pass) { return pass * kRowStep + thread() / kLanesInRow; }
  static RAGGEDMM_DEVICE int32_t own_column() { return thread() % kLanesInRow * kOctet; }

  explicit RAGGEDMM_DEVICE Square(uint8_t* bytes) : bytes_(bytes) {}

  [[nodiscard]] RAGGEDMM_DEVICE Octet& own(int pass) const {
    return reinterpret_cast<Octet&>(bytes_[place(own_row(pass), thread() % kLanesInRow)]);
  }

  // Starts to copy so many aligned values, and zeros after them.
  RAGGEDMM_DEVICE void fetch(int pass, const uint16_t* from, uint32_t count) const {
    isa::copy_words<4>(isa::shared_address(&own(pass)), from, count * sizeof(uint16_t));
  }

  // By the whole block, once it has filled the square and met. For square blocks it returns their largest.
  // `count` is how many codes each line gets. If `keeps_codes`, the values are codes, and get no scale.
  RAGGEDMM_DEVICE float write_columns(const QuantizedMatrix& to, const Corner& corner, int32_t count,
                                      Rounding rounding, WarpMaxima& maxima, bool keeps_codes = false) const {
    Quarter quarters[kTurns];
    float largest[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      quarters[turn] = load_quarter(turn);
      const device::Packed<DType::kBFloat16, 2> two{largest_of_pairs(quarters[turn].words)};
      largest[turn] = device::largest_over_lanes<4>(isa::max_or_nan(std::fabs(two[0]), std::fabs(two[1])));
    }
    const bool is_square = has_square_blocks(to.scales.format);
    if (is_square) {
      largest[0] = largest[1] =
          keeps_codes ? kMaxE4M3 : largest_over_block(isa::max_or_nan(largest[0], largest[1]), maxima);
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int32_t line = octet_of(turn) * kOctet + isa::lane_index() / 4;
      const int32_t column = corner.first_column + line;
      if (column >= corner.columns) continue;
      const Fp8Scale scale(largest[turn], rounding);
      if (isa::lane_index() % 4 == 0 && (!is_square || line == 0) && !keeps_codes) {
        const Matrix& scales = to.scales.blocks;
        static_cast<uint32_t*>(
            scales.data)[scales.offset(corner.group, is_square ? column / kFp8Block : column, corner.block)] =
            scale.bits();
      }
      if (to.codes.data == nullptr) continue;
      uint8_t* start = static_cast<uint8_t*>(to.codes.data) + to.codes.offset(corner.group, column, 0) +
                       corner.block * kFp8Block;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int32_t first = half * kFp8Block / 2 + isa::lane_index() % 4 * kPiece;
        const Codes<4> codes(scale, [&](int i) { return quarters[turn][half * kPiece + i]; });
        device::store_codes(start + first, codes, count - first);
      }
    }
    return largest[0];
  }

 private:
  static constexpr int kTurns = kLanesInRow / kWarps;
  static_assert(kTurns == 2);
  // Of one column: 16 rows in each half of the square. Four lanes have all of it.
  using Quarter = device::Packed<DType::kBFloat16, 2 * kPiece>;

  static RAGGEDMM_DEVICE uint32_t thread() { return static_cast<uint32_t>(isa::thread_index()); }
  static RAGGEDMM_DEVICE uint32_t octet_of(int turn) { return thread() / isa::kWarpSize * kTurns + turn; }

  // The swizzle spreads the rows that load_quarter takes together over all banks.
  static RAGGEDMM_DEVICE uint32_t place(uint32_t row, uint32_t octet) {
    return (row * kLanesInRow + (octet ^ (row / kPiece % 4 * 2 + row % 2))) * sizeof(Octet);
  }

  // ldmatrix gives a lane two neighbours among any eight rows. These are chosen so that its 16 follow on.
  [[nodiscard]] RAGGEDMM_DEVICE Quarter load_quarter(int turn) const {
    const uint32_t lane = isa::lane_index();
    Quarter quarter;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const uint32_t row =
          part / 2 * kFp8Block / 2 + lane % 8 / 2 * kPiece + part % 2 * 8 + lane / 8 * 2 + lane % 2;
      uint32_t words[4];
      isa::load_matrices<true>(words, isa::shared_address(bytes_) + place(row, octet_of(turn)));
#pragma unroll
      for (int i = 0; i < 4; ++i) quarter.words[4 * part + i] = words[i];
    }
    return quarter;
  }

  uint8_t* bytes_;
};

}  // namespace raggedmm::quantized
