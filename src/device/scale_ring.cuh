// The pipeline between the warp that fetches a tile's scales and the warps that multiply.
//
// Scales lie along the reduction in memory, and are needed across it. So each row has a stream of words, and
// line i of the ring holds word i of every row. Lines travel in chunks, so that a row's words are read
// together.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "device/cluster.cuh"
#include "isa/thread_copies.cuh"

namespace raggedmm::device {

inline constexpr int kScaleRingBytes = 17 * 1024;

// A line has kRows places, and 8 more for what all rows share.
template <int kRows, int kConsumerWarps>
class ScaleRing {
 public:
  static constexpr uint32_t kSlots = 4;
  static constexpr uint32_t kChunkLines = 1024 / kRows;
  static constexpr uint32_t kLineWords = kRows + 8;

  struct Storage {
    alignas(16) uint32_t lines[kSlots * kChunkLines][kLineWords];
    isa::Barrier full[kSlots];
    isa::Barrier empty[kSlots];

    RAGGEDMM_DEVICE void init(uint32_t thread) {
      if (thread >= kSlots) return;
      isa::init(full[thread], isa::kWarpSize);
      isa::init(empty[thread], kConsumerWarps);
    }
  };
  static_assert(sizeof(Storage::lines) <= kScaleRingBytes);

  // Rows 2t, 2t + 1, 2t + 8 and 2t + 9 of each 16 are neighbours: a thread's sums need just those.
  static RAGGEDMM_DEVICE constexpr uint32_t place_of(uint32_t row) {
    return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
  }

  // One warp. A lane has one line of each chunk, and every kRowStep-th row of it.
  class Writer {
   public:
    static constexpr int kRowStep = isa::kWarpSize / kChunkLines;

    explicit RAGGEDMM_DEVICE Writer(Storage& storage) : storage_(storage) {}

    static RAGGEDMM_DEVICE uint32_t own_row() { return isa::lane_index() / kChunkLines; }

    // Calls fill(word, line) for this lane's lines among a tile's.
    template <class Fill>
    RAGGEDMM_DEVICE void write(uint32_t lines, const Fill& fill) {
#pragma unroll 1
      for (uint32_t first = 0; first < lines; first += kChunkLines, ++turn_.count) {
        const uint32_t own = isa::lane_index() % kChunkLines;
        isa::wait(storage_.empty[turn_.slot()], turn_.parity() ^ 1);
        if (first + own < lines)
          fill(first + own, isa::shared_address(storage_.lines[turn_.slot() * kChunkLines + own]));
        isa::arrive_after_thread_copies(storage_.full[turn_.slot()]);
      }
    }

    // Fills this lane's places among `rows`. `from` is its own first row's word, of which `bytes` exist.
    static RAGGEDMM_DEVICE void copy_rows(isa::SharedAddress line, const uint8_t* from, int64_t pitch,
                                          int32_t rows, uint32_t bytes) {
      line += place_of(own_row()) * sizeof(uint32_t);
#pragma unroll 1
      for (rows -= static_cast<int32_t>(own_row()); rows > 0; rows -= 32, line += 32 * sizeof(uint32_t)) {
#pragma unroll
        for (int row = 0; row < 32; row += kRowStep, from += kRowStep * pitch) {
          if (row < rows) isa::copy_word(line + place_of(row) * sizeof(uint32_t), from, bytes);
        }
      }
    }

   private:
    Storage& storage_;
    Turn<kSlots> turn_;
  };

  // Whole warps.
  class Reader {
   public:
    explicit RAGGEDMM_DEVICE Reader(Storage& storage) : storage_(storage) {}

    RAGGEDMM_DEVICE const uint32_t* wait() {
      if (line_ % kChunkLines == 0) isa::wait(storage_.full[chunk().slot()], chunk().parity());
      return storage_.lines[line_ % (kSlots * kChunkLines)];
    }

    // Once `lines` have been read, which lie in one chunk.
    RAGGEDMM_DEVICE void advance(uint32_t lines = 1) {
      if ((line_ + lines) % kChunkLines == 0) {
        isa::sync_warp();
        isa::arrive(storage_.empty[chunk().slot()], isa::lane_index() == 0);
      }
      line_ += lines;
    }

    // The next tile starts with a new chunk.
    RAGGEDMM_DEVICE void end_tile() {
      if (line_ % kChunkLines != 0) advance(kChunkLines - line_ % kChunkLines);
    }

   private:
    [[nodiscard]] RAGGEDMM_DEVICE Turn<kSlots> chunk() const { return {line_ / kChunkLines}; }

    Storage& storage_;
    uint32_t line_ = 0;
  };
};

}  // namespace raggedmm::device
