// 128 by 128 BF16 values in shared memory, which a block of threads fills by rows, and quantizes either way.
//
// These kernels are bound by their instructions, of which a value needs five. So addresses are found once.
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

  [[nodiscard]] RAGGEDMM_DEVICE int32_t columns_left() const { return columns - first_column; }
};

// Where a square's rows or columns go. Either pointer may be null.
struct Lines {
  uint8_t* codes;
  uint32_t* scales;
  int64_t pitch, scale_stride;
  int32_t count, length;  // of those that exist
  int32_t filled;         // of that length. The rest is zeros
  bool share_a_scale;

  // The lines of `to` from `first` on, in one block of its columns.
  static RAGGEDMM_DEVICE Lines of(const QuantizedMatrix& to, uint32_t group, uint32_t first, uint32_t block,
                                  int32_t count, int32_t length, int32_t filled = kFp8Block) {
    const bool is_square = has_square_blocks(to.scales.format);
    const Matrix& scales = to.scales.blocks;
    auto* codes = static_cast<uint8_t*>(to.codes.data);
    auto* words = static_cast<uint32_t*>(scales.data);
    return {
        codes == nullptr ? codes : codes + to.codes.offset(group, first, 0) + uint64_t{block} * kFp8Block,
        words == nullptr ? words : words + scales.offset(group, is_square ? first / kFp8Block : first, block),
        to.codes.row_stride,
        scales.row_stride,
        count,
        length,
        filled,
        is_square};
  }
};

enum class Along : uint8_t { kRows, kColumns };

class Square {
 public:
  // A thread's own octets are the same columns of every kRowStep-th row.
  static constexpr uint32_t kLanesInRow = kFp8Block / kOctet;
  static constexpr uint32_t kRowStep = kThreads / kLanesInRow;
  static constexpr int kPasses = kFp8Block / kRowStep;
  static RAGGEDMM_DEVICE int32_t own_row(int pass) {
    return static_cast<int32_t>(pass * kRowStep + thread() / kLanesInRow);
  }
  static RAGGEDMM_DEVICE int32_t own_column() {
    return static_cast<int32_t>(thread() % kLanesInRow * kOctet);
  }

  explicit RAGGEDMM_DEVICE Square(uint8_t* bytes) : bytes_(bytes) {}

  [[nodiscard]] RAGGEDMM_DEVICE Octet& own(uint32_t pass) const {
    const uint32_t row = thread() / kLanesInRow;
    return at((place(row, thread() % kLanesInRow, row % 2) ^ place(0, pass % 4 * 2)) +
              place(pass * kRowStep, 0));
  }

  // Starts to copy this thread's octet of `rows` aligned rows, and zeros below them. Its row of each pass is
  // source(pass) of `values`, which start at the thread's column.
  template <class Source>
  RAGGEDMM_DEVICE void fetch(const uint16_t* values, int64_t row_stride, int32_t rows,
                             const Source& source) const {
    const auto pitch = static_cast<uint32_t>(row_stride * sizeof(uint16_t));
    uint32_t sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) sources[pass] = source(pass);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      isa::copy_or_zero(isa::shared_address(&own(pass)),
                        reinterpret_cast<const uint8_t*>(values) + uint64_t{sources[pass]} * pitch,
                        own_row(pass) < rows);
    }
  }

  // By the whole block, once it has filled the square and met. If `keeps_codes`, the values are codes.
  template <Along kAlong>
  RAGGEDMM_DEVICE void quantize(const Lines& to, Rounding rounding, WarpMaxima& maxima,
                                bool keeps_codes = false) const {
    Quarter quarters[kTurns];
    float largest[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      quarters[turn] = quarter_of<kAlong>(turn);
      largest[turn] = device::largest_over_lanes<4>(largest_in(quarters[turn]));
    }
    if (to.share_a_scale) {
      largest[0] = largest[1] =
          keeps_codes ? kMaxE4M3
                      : largest_over_block(isa::max_or_nan(largest[0], largest[1]), maxima, kWarps);
    }
    const uint32_t first = isa::lane_index() % 4U * kPiece;
    const bool writes_scales = to.scales != nullptr && (to.share_a_scale ? thread() : first) == 0;
    int64_t offset = line_of(0) * to.pitch + first;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn, offset += kOctet * to.pitch) {
      if (const auto line = static_cast<int32_t>(line_of(turn)); line >= to.count) break;
      const Fp8Scale scale(largest[turn], rounding);
      if (writes_scales && (turn == 0 || !to.share_a_scale))
        to.scales[line_of(turn) * to.scale_stride] = scale.bits();
      if (to.codes == nullptr) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Codes codes = half == 0 || to.filled > kHalf ? encode(scale, quarters[turn], half) : Codes{};
        device::store_codes(to.codes + offset + int64_t{half} * kHalf, codes,
                            to.length - static_cast<int32_t>(first) - half * kHalf);
      }
    }
  }

  // The same for MXFP8, whose block is the pieces of two lanes. `scales` starts at the square's first one.
  template <Along kAlong>
  RAGGEDMM_DEVICE void quantize_to_mx(const Lines& to, const Matrix& scales) const {
    constexpr int kBlock = block_columns(Format::kMxFp8);
    Quarter quarters[kTurns];
    float largest[kTurns][2];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      quarters[turn] = quarter_of<kAlong>(turn);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        largest[turn][half] =
            device::largest_over_lanes<kBlock / kPiece>(largest_in(quarters[turn], half, 1));
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto line = static_cast<int32_t>(line_of(turn));
        const int32_t first = isa::lane_index() % 4 * kPiece + half * kHalf;
        if (line >= to.count || first >= to.length) continue;
        const BlockScale<Format::kMxFp8> scale(largest[turn][half], Rounding::kDefault);
        if (first % kBlock == 0)
          static_cast<uint8_t*>(scales.data)[scales.offset(0, line, first / kBlock)] = scale.bits();
        if (to.codes != nullptr)
          device::store_codes(to.codes + line * to.pitch + first, encode(scale, quarters[turn], half),
                              kPiece);
      }
    }
  }

 private:
  static constexpr int kTurns = kLanesInRow / kWarps;
  static constexpr int kHalf = kFp8Block / 2;
  static_assert(kTurns == 2 && kRowStep == kPiece);
  // Of one line: a piece in each of its halves. Four lanes have all of it.
  using Quarter = device::Packed<DType::kBFloat16, 2 * kPiece>;
  using Codes = device::Packed<DType::kFloat32, kPiece / 4>;

  static RAGGEDMM_DEVICE uint32_t thread() { return static_cast<uint32_t>(isa::thread_index()); }
  static RAGGEDMM_DEVICE uint32_t warp() { return thread() / isa::kWarpSize; }
  static RAGGEDMM_DEVICE uint32_t line_of(int turn) {
    return (warp() * kTurns + turn) * kOctet + thread() % isa::kWarpSize / 4;
  }

  // A row's swizzle is row / 16 % 4 * 2 + row % 2, which spreads either kind of quarter over all banks.
  static RAGGEDMM_DEVICE uint32_t place(uint32_t row, uint32_t octet, uint32_t swizzle = 0) {
    return (row * kLanesInRow + (octet ^ swizzle)) * sizeof(Octet);
  }
  [[nodiscard]] RAGGEDMM_DEVICE Octet& at(uint32_t offset) const {
    return reinterpret_cast<Octet&>(bytes_[offset]);
  }

  [[nodiscard]] RAGGEDMM_DEVICE Quarter quarter_of_row(int turn) const {
    const uint32_t own = place(line_of(0), thread() % 4 * 2, warp() % 4 * 2 + line_of(0) % 2);
    Quarter quarter;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const Octet octet = at((own ^ place(0, part % 2)) + place(turn * kOctet, part / 2 * kHalf / kOctet));
#pragma unroll
      for (int i = 0; i < 4; ++i) quarter.words[4 * part + i] = octet.words[i];
    }
    return quarter;
  }

  // ldmatrix gives a lane two neighbours among any eight rows. These are chosen so that its 16 follow on.
  [[nodiscard]] RAGGEDMM_DEVICE Quarter quarter_of_column(int turn) const {
    const uint32_t lane = thread() % isa::kWarpSize;
    const uint32_t own =
        place(lane % 8 / 2 * kPiece + lane / 8 * 2 + lane % 2, warp() * kTurns + turn, lane % 8);
    Quarter quarter;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      uint32_t words[4];
      isa::load_matrices<true>(words,
                               isa::shared_address(bytes_) + own + place(part / 2 * kHalf + part % 2 * 8, 0));
#pragma unroll
      for (int i = 0; i < 4; ++i) quarter.words[4 * part + i] = words[i];
    }
    return quarter;
  }

  template <Along kAlong>
  [[nodiscard]] RAGGEDMM_DEVICE Quarter quarter_of(int turn) const {
    return kAlong == Along::kRows ? quarter_of_row(turn) : quarter_of_column(turn);
  }

  // The greatest magnitude in some of its pieces, or NaN.
  static RAGGEDMM_DEVICE float largest_in(const Quarter& quarter, int first = 0, int pieces = 2) {
    constexpr int kWords = kPiece / 2;
    const int start = first * kWords;
    device::Packed<DType::kBFloat16, 2> two{quarter.words[start]};
#pragma unroll
    for (int i = 1; i < pieces * kWords; ++i)
      two.words[0] = isa::larger_of_pairs<DType::kBFloat16>(two.words[0], quarter.words[start + i]);
    return isa::max_or_nan(std::fabs(two[0]), std::fabs(two[1]));
  }

  template <Format kFormat>
  static RAGGEDMM_DEVICE Codes encode(const BlockScale<kFormat>& scale, const Quarter& quarter, int half) {
    Codes codes;
#pragma unroll
    for (int word = 0; word < kPiece / 4; ++word)
      codes.words[word] =
          device::encode_word(scale, [&](int i) { return quarter[half * kPiece + 4 * word + i]; });
    return codes;
  }

  uint8_t* bytes_;
};

}  // namespace raggedmm::quantized
