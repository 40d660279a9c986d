// The pipeline between the warp that fetches a tile's scales and the warps that multiply.
//
// Scales lie along the reduction in memory, and are needed across it. So each row has a stream of words, and
// line i of the ring holds word i of every row. Lines travel in chunks, so that a row's words are read
// together.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "kernels/device/pipeline_state.cuh"
#include "kernels/isa/mbarrier.cuh"
#include "kernels/isa/thread_copies.cuh"

namespace raggedmm::device {

// Who reads the words: threads whose rows are on the MMA's M or its N, or Blackwell's copy to tensor memory.
enum class ScaleOrder : uint8_t { kRowsOnM, kRowsOnN, kAtoms };

template <int kRows, int kConsumerWarps, ScaleOrder kOrder, uint32_t kSlots, uint32_t kLines = 8>
class ScaleRing {
  static constexpr bool kRowsAreOnM = kOrder == ScaleOrder::kRowsOnM;

 public:
  static constexpr uint32_t kChunkLines = kLines;

  struct Storage {
    alignas(16) uint32_t words[kSlots * kChunkLines * kRows];
    isa::Barrier full[kSlots];
    isa::Barrier empty[kSlots];

    RAGGEDMM_DEVICE void init() {
      isa::init(full, isa::kWarpSize);
      isa::init(empty, kConsumerWarps);
    }
  };

  // A word lies at the sum of its line's place and its row's. What a thread needs together is side by side.
  // With the rows on the MMA's M, that is four lines of a row. On its N, it is rows 2t, 2t + 1, 2t + 8 and
  // 2t + 9 of each 16. An atom has 128 rows, in the order of core/swizzle.hpp.
  static RAGGEDMM_DEVICE constexpr uint32_t place_of_line(uint32_t line) {
    return kRowsAreOnM ? line / 4 * 4 * kRows + line % 4 : line * kRows;
  }
  static RAGGEDMM_DEVICE constexpr uint32_t place_of_row(uint32_t row) {
    if constexpr (kOrder == ScaleOrder::kAtoms) return row / 128 * 128 + row % 32 * 4 + row % 128 / 32;
    return kRowsAreOnM ? 4 * row : row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
  }

  // A lane's share of a chunk: kWords lines of every kRowStep-th row.
  template <uint32_t kWordsAtOnce>
  struct Share {
    static constexpr uint32_t kWords = kWordsAtOnce;
    static_assert(kWords == 1 || (kWords == 4 && kRowsAreOnM));
    static constexpr uint32_t kLanesInRow = kChunkLines / kWords;
    static constexpr int kRowStep = isa::kWarpSize / kLanesInRow;

    uint32_t line;          // the first, among the tile's
    isa::SharedAddress at;  // that line's place

    static RAGGEDMM_DEVICE uint32_t first_row() { return isa::lane_index() / kLanesInRow; }

    // Fills its part of `rows` rows from `first` on. `from` has its own first one, of which `bytes` exist.
    // The rows must lie in one atom, if there are atoms.
    RAGGEDMM_DEVICE void copy_rows(uint32_t first, int32_t rows, const uint8_t* from, int64_t pitch,
                                   uint32_t bytes) const {
      isa::SharedAddress to = at + place_of_row(first + first_row()) * sizeof(uint32_t);
#pragma unroll 1
      for (rows -= static_cast<int32_t>(first_row()); rows > 0; rows -= 32) {
#pragma unroll
        for (int row = 0; row < 32; row += kRowStep) {
          if (row < rows) isa::copy_words<kWords>(to + place_of_row(row) * sizeof(uint32_t), from, bytes);
          from += kRowStep * pitch;
          isa::pin(from);
        }
        to += place_of_row(32) * sizeof(uint32_t);
      }
    }
  };

  // One warp.
  class Writer {
   public:
    explicit RAGGEDMM_DEVICE Writer(Storage& storage) : storage_(storage) {}

    // Calls fill(share) for each of this lane's shares of a tile's lines.
    template <uint32_t kWords, class Fill>
    RAGGEDMM_DEVICE void write(uint32_t lines, const Fill& fill) {
#pragma unroll 1
      for (uint32_t first = 0; first < lines; first += kChunkLines, ++state_.count) {
        const uint32_t own = isa::lane_index() % Share<kWords>::kLanesInRow * kWords;
        const uint32_t* at = storage_.words + place_of_line(state_.slot() * kChunkLines + own);
        isa::wait(storage_.empty[state_.slot()], state_.parity() ^ 1);
        if (first + own < lines) fill(Share<kWords>{first + own, isa::shared_address(at)});
        isa::arrive_after_thread_copies(storage_.full[state_.slot()]);
      }
    }

   private:
    Storage& storage_;
    PipelineState<kSlots> state_;
  };

  struct ArriveAsWarp {
    RAGGEDMM_DEVICE void operator()(isa::Barrier& empty) const {
      isa::sync_warp();
      isa::arrive(empty, isa::lane_index() == 0);
    }
  };

  struct KeepChunk {
    RAGGEDMM_DEVICE void operator()(isa::Barrier& /*empty*/) const {}
  };

  // Whole warps.
  class Reader {
   public:
    explicit RAGGEDMM_DEVICE Reader(Storage& storage) : storage_(storage) {}

    [[nodiscard]] RAGGEDMM_DEVICE bool starts_chunk() const { return line_ % kChunkLines == 0; }

    // Returns the next line's place.
    RAGGEDMM_DEVICE uint32_t wait_for_place() {
      if (starts_chunk()) isa::wait(storage_.full[chunk().slot()], chunk().parity());
      return place_of_line(line_ % (kSlots * kChunkLines));
    }
    RAGGEDMM_DEVICE const uint32_t* wait() { return storage_.words + wait_for_place(); }

    // Once `lines` have been read, which lie in one chunk. After its last, this calls release(its barrier).
    template <class Release = ArriveAsWarp>
    RAGGEDMM_DEVICE void advance(uint32_t lines = 1, const Release& release = {}) {
      if ((line_ + lines) % kChunkLines == 0) release(storage_.empty[chunk().slot()]);
      line_ += lines;
    }

    // For a reader that takes whole chunks.
    RAGGEDMM_DEVICE const uint32_t* wait_for_chunk() {
      isa::wait(storage_.full[chunk().slot()], chunk().parity());
      return storage_.words + place_of_line(chunk().slot() * kChunkLines);
    }
    RAGGEDMM_DEVICE void end_chunk() {
      ArriveAsWarp{}(storage_.empty[chunk().slot()]);
      line_ += kChunkLines;
    }

    // The next tile starts with a new chunk.
    template <class Release = ArriveAsWarp>
    RAGGEDMM_DEVICE void end_tile(const Release& release = {}) {
      if (line_ % kChunkLines != 0) advance(kChunkLines - line_ % kChunkLines, release);
    }

   private:
    [[nodiscard]] RAGGEDMM_DEVICE PipelineState<kSlots> chunk() const { return {line_ / kChunkLines}; }

    Storage& storage_;
    uint32_t line_ = 0;
  };
};

}  // namespace raggedmm::device
