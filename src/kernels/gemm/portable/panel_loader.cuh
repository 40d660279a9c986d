// Copies one operand of a tile into shared memory, a stage at a time. What lies outside the tile becomes
// zero.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/gemm/portable/config.cuh"
#include "kernels/isa/thread_copies.cuh"

namespace raggedmm::portable {

// A tile's rows of `left`, or its columns of `right`, from the start of its reduction.
struct Source {
  const uint8_t* start;
  int64_t pitch;  // between lines, in bytes
  int32_t count;

  // A single line may have any pitch, and even a copy of no bytes should have an aligned address.
  static RAGGEDMM_DEVICE int64_t aligned(int64_t pitch) { return pitch & -kPieceSize; }

  static RAGGEDMM_DEVICE Source left(const Problem& problem, const Tile& tile, int bytes, bool is_k_major) {
    const Matrix own = problem.left.of(tile.group);
    return {
        static_cast<const uint8_t*>(own.data) + own.offset(tile.group, tile.first_row, tile.first_k) * bytes,
        aligned((is_k_major ? own.row_stride : own.column_stride) * bytes), tile.rows};
  }
  // From column `first` on.
  static RAGGEDMM_DEVICE Source right(const Matrix& matrix, const Tile& tile, int32_t first, int bytes,
                                      bool is_k_major) {
    const Matrix own = matrix.of(tile.group);
    return {static_cast<const uint8_t*>(own.data) + own.offset(tile.group, tile.first_k, first) * bytes,
            aligned((is_k_major ? own.column_stride : own.row_stride) * bytes), tile.columns - first};
  }
  static RAGGEDMM_DEVICE Source codes(const Matrix& matrix, const Tile& tile, int32_t first, bool has_nibbles,
                                      bool is_k_major) {
    Source source = right(matrix, tile, first, 1, is_k_major);
    if (has_nibbles && !is_k_major) source.start -= first / 2;  // two columns share a byte
    return source;
  }
};

// For 16-bit values.
template <int kExtent, bool kIsKMajor>
class PanelLoader {
 public:
  explicit RAGGEDMM_DEVICE PanelLoader(const Source& source)
      : from_(source.start + line() * source.pitch + piece() * kPieceSize),
        pitch_(source.pitch),
        count_(std::min(source.count, kExtent)) {}

  // `depth` is what is left of the reduction.
  RAGGEDMM_DEVICE void load_next(isa::SharedAddress panel, int32_t depth) {
    const isa::SharedAddress to = panel + swizzled(line(), piece() * kPieceSize);
    if constexpr (kIsKMajor) {
      copy_lines<kExtent>(to, from_, count_, depth);
      from_ += kLineBytes;
    } else {
#pragma unroll
      for (int box = 0; box < kExtent / kLineValues; ++box) {
        const int bytes_before = box * kLineBytes;
        copy_lines<kLineValues>(to + box * kBoxBytes, from_ + bytes_before, depth,
                                count_ - box * kLineValues);
      }
      from_ += kLineValues * pitch_;
    }
  }

 private:
  static constexpr int kPiecesInLine = kLineBytes / kPieceSize;
  static constexpr int kPieceValues = kPieceSize / sizeof(uint16_t);
  static constexpr int kLinesAtOnce = kThreads / kPiecesInLine;

  static RAGGEDMM_DEVICE int64_t line() { return static_cast<uint32_t>(isa::thread_index()) / kPiecesInLine; }
  static RAGGEDMM_DEVICE int64_t piece() {
    return static_cast<uint32_t>(isa::thread_index()) % kPiecesInLine;
  }

  template <int kLines>
  RAGGEDMM_DEVICE void copy_lines(isa::SharedAddress to, const uint8_t* from, int32_t lines,
                                  int32_t values) const {
    lines -= static_cast<int32_t>(line());
    if (values >= kLineValues) {
#pragma unroll
      for (int first = 0; first < kLines; first += kLinesAtOnce) {
        isa::copy_or_zero(to + first * kLineBytes, from, first < lines);
        from += kLinesAtOnce * pitch_;
        isa::pin(from);
      }
      return;
    }
    // A line that ends early. Unrolled, this would be merged into the usual path.
    const int32_t own =
        std::clamp(values - static_cast<int32_t>(piece()) * kPieceValues, 0, int{kPieceValues});
#pragma unroll 1
    for (int first = 0; first < kLines; first += kLinesAtOnce, from += kLinesAtOnce * pitch_)
      isa::copy_words<4>(to + first * kLineBytes, from, first < lines ? own * sizeof(uint16_t) : 0);
  }

  const uint8_t* from_;  // this thread's first piece of the next stage
  int64_t pitch_;
  int32_t count_;
};

// The panel of `right`. Beside a fused activation, each half of it may come from another matrix.
template <class Config, bool kIsKMajor>
class ColumnLoader {
 public:
  RAGGEDMM_DEVICE ColumnLoader(const Problem& problem, const Tile& tile)
      : first_(source_of(problem, tile, 0)), second_(source_of(problem, tile, 1)) {}

  RAGGEDMM_DEVICE void load_next(isa::SharedAddress panel, int32_t depth) {
    first_.load_next(panel, depth);
    if constexpr (kHasHalves) second_.load_next(panel + kBoxBytes, depth);
  }

 private:
  static constexpr bool kHasHalves = Config::kFusion == Fusion::kActivation;

  static RAGGEDMM_DEVICE Source source_of(const Problem& problem, const Tile& tile, int strip) {
    return Source::right(Config::has_up(problem) && strip == 1 ? problem.up : problem.right, tile,
                         Config::strip_column(problem, tile, strip), sizeof(uint16_t), kIsKMajor);
  }

  PanelLoader<kHasHalves ? kLineValues : Config::kColumns, kIsKMajor> first_, second_;
};

}  // namespace raggedmm::portable
