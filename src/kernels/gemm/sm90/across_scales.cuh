// Scales for an input gradient, which sums down the weights' stored rows. Each k then has its own, so they
// travel in the stage, after its codes. The consumers have no time to convert them, so the scale loader does.
//
// A stage's lines come in runs of eight, and a consumer's thread t of four has lines 2t and 2t + 1 of every
// run.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/gemm/pipeline/loader.cuh"
#include "kernels/gemm/sm90/config.cuh"
#include "kernels/gemm/sm90/expanders.cuh"

namespace raggedmm::sm90 {

inline constexpr int kRunLines = 8;
inline constexpr int kRunsInPanel = kBlockDepth / kRunLines;
inline constexpr int kRunsInStage = 2 * kRunsInPanel;

struct StagedScales {
  struct alignas(16) Words {
    uint32_t of[4];
  };
  // For 4-bit codes, [block][run / 4][t].of[run % 4] is the BF16 pair that multiplies two expanded codes. For
  // others, [run / 2][t] has the words of the four lines as they are stored: an FP32 scale, or four of one
  // byte.
  union {
    Words factors[8][kRunsInStage / 4][4];
    Words stored[kRunsInStage / 2][4];
  };
  uint32_t are_large;  // some E8M0 scale is above 1, so the factors lack their 2^126

  template <class Config>
  static RAGGEDMM_DEVICE StagedScales& in(const uint8_t* stage) {
    static_assert(sizeof(StagedScales) <= Config::kStagedScaleBytes);
    return *reinterpret_cast<StagedScales*>(const_cast<uint8_t*>(stage) + Config::kStripBoxBytes);
  }
};

// Lane 4g + t of a scale loader has thread t's lines of runs 2g and 2g + 1.
RAGGEDMM_DEVICE int32_t first_line_of_lane() {
  return isa::lane_index() / 4 * 16 + isa::lane_index() % 4 * 2;
}

// A warp. It fills the same stages as the loader.
template <class Config>
class AcrossScaleLoader {
 public:
  RAGGEDMM_DEVICE AcrossScaleLoader(const Params& params, Config::Shared& shared)
      : params_(params), pool_(shared.pool), ring_(shared.ring, 1) {}

  RAGGEDMM_DEVICE void load(const Tile& tile) {
    if (tile.depth == 0) return;
    Config::kRightHasNibbles&& has_e4m3_scales(params_.scales.right.format) ? fill_stages<2>(tile)
                                                                            : fill_stages<1>(tile);
    pass_low_rank_stages<Config>(params_, tile, ring_);
  }

 private:
  // The scales of the block's 128 columns.
  struct Source {
    const uint8_t* own;  // the lane's first line
    int64_t line_pitch, stage_pitch;
    int32_t bytes;  // from there to the row's end
  };

  template <int kWords>
  struct Lines {
    uint32_t words[kWords][4];
  };

  // Loads run a stage ahead.
  template <int kWords>
  RAGGEDMM_DEVICE void fill_stages(const Tile& tile) {
    Source source = source_of(tile);
    Lines<kWords> next = read<kWords>(source, tile.depth);
#pragma unroll 1
    for (int32_t rest = tile.depth; rest > 0;) {
      const Lines<kWords> lines = next;
      source.own += source.stage_pitch;
      rest -= Config::kStageDepth;
      next = read<kWords>(source, rest);
      isa::sync_warp();
      const auto stage = ring_.acquire(Config::stage_bytes(tile.rows));
      write(lines, StagedScales::in<Config>(pool_ + stage.offset));
      isa::arrive(stage.full);
    }
  }

  [[nodiscard]] RAGGEDMM_DEVICE Source source_of(const Tile& tile) const {
    const Format format = params_.scales.right.format;
    const Matrix own = params_.scales.right.blocks.of(tile.group);
    const bool is_fp32 = !Config::kRightHasNibbles && has_fp32_scales(format);
    const int size = is_fp32 ? sizeof(float) : 1;
    const int32_t column = Config::strip_column(params_.problem, tile, 0);
    const int32_t first = column >> block_column_bits(format);
    const int32_t count =
        is_fp32 ? int32_t{column < tile.columns} : (tile.columns >> byte_block_bits(format)) - first;
    const int64_t pitch = own.row_stride * size;
    const bool is_square = is_fp32 && has_square_blocks(format);
    const int64_t line_pitch = is_square ? 0 : pitch;
    return {static_cast<const uint8_t*>(own.data) + own.offset(tile.group, 0, first) * size +
                first_line_of_lane() * line_pitch,
            line_pitch, is_square ? pitch : Config::kStageDepth * pitch, count * size};
  }

  // What lies past the reduction's end, or a row's, is zero.
  template <int kWords>
  [[nodiscard]] RAGGEDMM_DEVICE Lines<kWords> read(const Source& source, int32_t rest) const {
    Lines<kWords> lines{};
    const auto for_each_line = [&](const auto& visit) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int line = i / 2 * kRunLines + i % 2;
        visit(i, source.own + line * source.line_pitch, first_line_of_lane() + line < rest);
      }
    };
    if (!params_.are_scales_skewed && source.bytes >= 4 * kWords) {
      for_each_line([&](int i, const uint8_t* from, bool exists) {
#pragma unroll
        for (int word = 0; word < kWords; ++word)
          lines.words[word][i] = exists ? reinterpret_cast<const uint32_t*>(from)[word] : 0;
      });
    } else {
      for_each_line([&](int i, const uint8_t* from, bool exists) {
#pragma unroll
        for (int byte = 0; byte < 4 * kWords; ++byte)
          lines.words[byte / 4][i] |= (exists && byte < source.bytes ? uint32_t{from[byte]} : 0)
                                      << byte % 4 * 8;
      });
    }
    return lines;
  }

  // factors_of(codes) gets two lines' scales in its low half, and again in the low byte of either half.
  template <int kWords, class FactorsOf>
  static RAGGEDMM_DEVICE void write_factors(const Lines<kWords>& lines, StagedScales& to,
                                            const FactorsOf& factors_of) {
    struct alignas(8) TwoRuns {
      uint32_t first, second;
    };
    const int lane = isa::lane_index();
#pragma unroll
    for (int block = 0; block < 4 * kWords; ++block) {
      const uint32_t (&words)[4] = lines.words[block / 4];
      const uint32_t selector = block % 4 * 0x1111 + 0x0440;
      reinterpret_cast<TwoRuns*>(&to.factors[block][lane / 8][lane % 4])[lane / 4 % 2] = {
          factors_of(isa::permute_bytes(words[0], words[1], selector)),
          factors_of(isa::permute_bytes(words[2], words[3], selector))};
    }
  }

  // The factors are those of NibbleExpander.
  static RAGGEDMM_DEVICE void write(const Lines<2>& lines, StagedScales& to) {
    write_factors(lines, to, [](uint32_t codes) { return factors_of_e4m3(codes, 0); });
  }

  static RAGGEDMM_DEVICE void write(const Lines<1>& lines, StagedScales& to) {
    const uint32_t (&words)[4] = lines.words[0];
    if constexpr (Config::kRightHasNibbles) {
      const uint32_t are_large =
          isa::ballot(((words[0] | words[1] | words[2] | words[3]) & 0x8080'8080) != 0);
      to.are_large = are_large;
      if (are_large == 0) {
        return write_factors(lines, to, [](uint32_t codes) { return factors_of_e8m0(codes & 0x00FF'00FF); });
      }
      write_factors(lines, to, [](uint32_t codes) {
        return isa::low_halves(device::expand_e8m0(isa::byte_of(codes, 0)),
                               device::expand_e8m0(isa::byte_of(codes, 2)));
      });
    } else {
      to.stored[isa::lane_index() / 4][isa::lane_index() % 4] = {words[0], words[1], words[2], words[3]};
    }
  }

  const Params& params_;
  const uint8_t* pool_;
  Config::Ring::Producer ring_;
};

// What a consumer knows beforehand. It has the calls of ColumnScales, but no ring to turn.
template <class Config>
class AcrossScales {
 public:
  RAGGEDMM_DEVICE AcrossScales(const Params& params, Config::Shared& /*shared*/, int /*warpgroup*/)
      : params_(params), warp_(isa::warp_uniform(isa::thread_index() / isa::kWarpSize)) {}

  RAGGEDMM_DEVICE void begin_tile(const Tile& /*tile*/, int32_t /*strip_column*/) const {}
  template <int kLines>
  RAGGEDMM_DEVICE void next(uint32_t (& /*lines*/)[kLines][2]) const {}
  RAGGEDMM_DEVICE void end_tile() const {}

  [[nodiscard]] RAGGEDMM_DEVICE const Scales& kind() const { return params_.scales.right; }
  // Among the block's consumers. Its 16 columns lie in one block of any format.
  [[nodiscard]] RAGGEDMM_DEVICE uint32_t warp() const { return warp_; }

 private:
  const Params& params_;
  uint32_t warp_;
};

}  // namespace raggedmm::sm90
