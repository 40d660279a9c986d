// The issuer: the warp that starts every MMA. As on Hopper, the strips are the MMA's A, and the rows its B.
//
// The whole warp runs the loop, so that its state is uniform, and one elected lane issues. In a pair, the
// first block's issuer works for both, and the other's only relays that its stages are full.
#pragma once

#include <cstdint>

#include "kernels/device/pipeline_state.cuh"
#include "kernels/gemm/pipeline/descriptors.cuh"
#include "kernels/gemm/sm100/config.cuh"
#include "kernels/gemm/sm100/instruction.hpp"
#include "kernels/isa/tcgen05.cuh"

namespace raggedmm::sm100 {

inline constexpr uint32_t kDescriptorVersion = 1;

template <Major kMajor>
using OperandDescriptor = SwizzledDescriptor<kMajor, kDescriptorVersion>;

// Atoms are 32 rows of 16 bytes, without a swizzle. A step is a line of the ring.
using AtomDescriptor =
    Descriptor<kDescriptorVersion << 14 | 8 * 16 / kDescriptorUnit, 0, (1 + kRowAtoms) * kAtomBytes>;

// Takes each stage's scales from their ring to tensor memory.
template <class Config>
class ScaleCopier {
 public:
  RAGGEDMM_DEVICE ScaleCopier(Config::Shared& shared, isa::TensorAddress buffers)
      : ring_(shared.scales),
        of_strips_(isa::shared_address(shared.scales.words)),
        of_rows_(isa::shared_address(shared.scales.words) + kAtomBytes),
        buffers_(buffers) {}

  RAGGEDMM_DEVICE void wait() {
    offset_ = ring_.wait_for_place() * sizeof(uint32_t);
    if (ring_.starts_chunk()) {
      if constexpr (kGroup == 2) isa::acquire_shared_from_cluster();
      isa::fence_shared_for_async();
    }
    ++state_.count;
  }

  RAGGEDMM_DEVICE void copy(bool has_two_row_atoms, bool issues) {
#pragma unroll
    for (int line = 0; line < Config::kLinesInStage; ++line) {
      isa::copy_scales<kGroup>(of_strips_at(line), of_strips_.at(offset_, line), issues);
      isa::copy_scales<kGroup>(of_rows_at(line), of_rows_.at(offset_, line), issues);
    }
    if (has_two_row_atoms) {
#pragma unroll
      for (int line = 0; line < Config::kLinesInStage; ++line)
        isa::copy_scales<kGroup>(of_rows_at(line) + kAtomColumns, of_rows_.at(offset_ + kAtomBytes, line),
                                 issues);
    }
    ring_.advance(Config::kLinesInStage, release(issues));
  }

  // An MMA takes as many bytes of a row's scales as a stage has lines.
  RAGGEDMM_DEVICE void select(int step, isa::TensorMma& mma) const {
    const int byte = step * Config::kLinesInStage;
    mma.instruction |= scale_id_bits(byte % kAtomColumns);
    mma.a_scales = of_strips_at(byte / kAtomColumns);
    mma.b_scales = of_rows_at(byte / kAtomColumns);
  }

  RAGGEDMM_DEVICE void end_tile(bool issues) { ring_.end_tile(release(issues)); }

 private:
  static constexpr int kGroup = Config::kClusterSize;

  static RAGGEDMM_DEVICE auto release(bool issues) {
    return [issues](isa::Barrier& empty) { isa::commit_tensor_work<kGroup>(empty, issues); };
  }

  [[nodiscard]] RAGGEDMM_DEVICE isa::TensorAddress of_strips_at(int line) const {
    return buffers_ + state_.slot() * Config::kScaleBufferColumns + line * (1 + kRowAtoms) * kAtomColumns;
  }
  [[nodiscard]] RAGGEDMM_DEVICE isa::TensorAddress of_rows_at(int line) const {
    return of_strips_at(line) + kAtomColumns;
  }

  Config::ScaleRing::Reader ring_;
  AtomDescriptor of_strips_, of_rows_;
  isa::TensorAddress buffers_;
  device::PipelineState<kScaleBuffers> state_;
  uint32_t offset_ = 0;  // of the stage's first line in the ring
};

struct NoScales {
  template <class Shared>
  RAGGEDMM_DEVICE NoScales(Shared& /*shared*/, isa::TensorAddress /*buffers*/) {}
};

template <class Config>
class Issuer {
 public:
  RAGGEDMM_DEVICE Issuer(Config::Shared& shared, isa::TensorAddress memory)
      : shared_(shared),
        ring_(shared.ring),
        strips_(isa::shared_address(shared.pool)),
        rows_(isa::shared_address(shared.pool) + Config::kLeftOffset),
        scales_(shared, memory + kSumBuffers * Config::kMaxRows),
        memory_(memory) {}

  // A tile of no depth takes its turn too, and leaves the sums as they were.
  RAGGEDMM_DEVICE void multiply(const Tile& tile, int32_t stages) {
    const auto n = round_up<uint32_t>(tile.rows, Config::k16BitRowStep);
    const uint32_t instruction = kTypes | shape_bits(kGroup * kStrips * kStripColumns, n);
    const uint32_t stage_bytes = Config::stage_bytes(tile.rows);
    const isa::TensorAddress sums = memory_ + state_.slot() * Config::kMaxRows;
    isa::wait(shared_.sums_empty[state_.slot()], state_.parity() ^ 1);
#pragma unroll 1
    for (int32_t block = 0; block < stages; ++block) {
      const uint32_t stage = wait_for_stage(stage_bytes);
      const bool issues = isa::elect_one();
      if constexpr (Config::kIsBlockScaled) scales_.copy(n > kAtomRows, issues);
#pragma unroll
      for (int step = 0; step < kMmasPerBlock; ++step) {
        isa::TensorMma mma{sums, strips_.at(stage, step), rows_.at(stage, step), instruction,
                           block > 0 || step > 0};
        if constexpr (Config::kIsBlockScaled) scales_.select(step, mma);
        isa::tensor_mma<kGroup, Config::kFormat>(mma, issues);
      }
      isa::commit_tensor_work<kGroup>(ring_.template slot<0>().empty, issues);
    }
    const bool issues = isa::elect_one();
    if constexpr (Config::kIsBlockScaled) scales_.end_tile(issues);
    isa::commit_tensor_work<kGroup>(shared_.sums_full[state_.slot()], issues);
    ++state_.count;
  }

 private:
  static constexpr int kGroup = Config::kClusterSize;
  static constexpr uint32_t kTypes = type_bits(Config::kFormat, Config::kDType) |
                                     major_bits(Config::kRight == Major::kMN, Config::kLeft == Major::kMN);

  RAGGEDMM_DEVICE uint32_t wait_for_stage(uint32_t bytes) {
    const uint32_t stage = ring_.wait(bytes);
    if constexpr (Config::kIsBlockScaled) {
      scales_.wait();
      // The manual does not order a copy after the MMAs that still read its buffer.
      ring_.template wait_until_released<kScaleBuffers>();
    }
    if constexpr (Config::kCanGather)
      isa::fence_shared_for_async();  // the gatherers cannot, as they never wait
    isa::fence_tensors_after_sync();
    return stage;
  }

  Config::Shared& shared_;
  Config::Ring::Consumer ring_;
  OperandDescriptor<Config::kRight> strips_;
  OperandDescriptor<Config::kLeft> rows_;
  std::conditional_t<Config::kIsBlockScaled, ScaleCopier<Config>, NoScales> scales_;
  isa::TensorAddress memory_;
  device::PipelineState<kSumBuffers> state_;
};

template <class Config>
RAGGEDMM_DEVICE void issue_tiles(const Params& params, typename Config::Shared& shared,
                                 isa::TensorAddress memory) {
  typename Config::Queue queue(shared.queue);
  Issuer<Config> issuer(shared, memory);
  for (Tile tile = queue.pop_as_warp(); tile.rows > 0; tile = queue.pop_as_warp())
    issuer.multiply(tile, Config::stage_count(params, tile));
}

}  // namespace raggedmm::sm100
