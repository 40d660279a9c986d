// The unloaders: warps that take a tile's sums from tensor memory, a piece at a time, through Hopper's
// epilogues. Meanwhile the next tile is summed in the other buffer.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/pipeline_state.cuh"
#include "kernels/gemm/pipeline/epilogue_16bit.cuh"
#include "kernels/gemm/pipeline/epilogue_fp32.cuh"
#include "kernels/gemm/pipeline/handover_epilogue.cuh"
#include "kernels/gemm/pipeline/listed_maps.cuh"
#include "kernels/gemm/sm100/config.cuh"
#include "kernels/gemm/sm100/old_values.cuh"
#include "kernels/isa/tcgen05.cuh"

namespace raggedmm::sm100 {

// If it `kAdds`, a 16-bit output's old values join the sums.
template <class Config, class Epilogue, bool kAdds>
class Unloader {
 public:
  RAGGEDMM_DEVICE Unloader(const Params& params, Config::Shared& shared, isa::TensorAddress memory, int index)
      : params_(params),
        shared_(shared),
        epilogue_(params, shared, index),
        maps_(params, shared),
        lanes_(memory + (16 * index << 16)),
        strip_(index / 4) {}

  RAGGEDMM_DEVICE void store(const Tile& tile) {
    const Problem& problem = params_.problem;
    maps_.next();
    if (problem.out.list != nullptr) drain();  // the slot of the last tile's map will be rewritten
    Strip rest{maps_.out(), Config::slab_in(problem.out, tile), Config::strip_column(problem, tile, strip_),
               tile.first_row, tile.rows};
    const Bias<Config> bias(problem, Config::is_up(problem, strip_) ? problem.up_bias : problem.bias, tile,
                            rest.column);
    const float global_scale = global_scale_of(tile);

    isa::wait(shared_.sums_full[state_.slot()], state_.parity());
    isa::fence_tensors_after_sync();
    // Epilogue warps take both strips, even one that lies past the edge.
    if (Config::kEpilogueWarps == 0 && rest.column >= tile.columns) return release_sums();
    isa::TensorAddress from = lanes_ + state_.slot() * Config::kMaxRows;
#pragma unroll 1
    for (; rest.rows > 0; rest.drop_rows(Config::kPendingRows), from += Config::kPendingRows) {
      float sums[Config::kPendingRows / 2] = {};
      if (tile.depth > 0) load(sums, from, global_scale);  // without an MMA, the buffer has an old tile's
      if (rest.rows <= Config::kPendingRows) release_sums();
      Strip piece = rest;
      piece.rows = std::min(rest.rows, int{Config::kPendingRows});
      if constexpr (kAdds) {
        epilogue_.accept(tile, piece, sums, OldValues<Config>(problem, tile, piece, bias));
      } else {
        epilogue_.accept(tile, piece, sums, bias);
      }
      epilogue_.advance(true);
    }
  }

  RAGGEDMM_DEVICE void drain() const { epilogue_.drain(); }

 private:
  static constexpr bool kHasGlobalScale = has_global_scale(Config::kFormat) || Config::kExpanders > 0;

  [[nodiscard]] RAGGEDMM_DEVICE float global_scale_of(const Tile& tile) const {
    if constexpr (kHasGlobalScale) {
      if (tile.depth > 0)
        return params_.scales.left.of_group(tile.group) *
               scales_of_strip<Config>(params_, strip_).of_group(tile.group);
    }
    return 1;
  }

  static RAGGEDMM_DEVICE void load(float (&sums)[Config::kPendingRows / 2], isa::TensorAddress from,
                                   float global_scale) {
    isa::start_tensor_load(sums, from);
    isa::wait_for_tensor_load(sums);
    if constexpr (kHasGlobalScale) {
#pragma unroll
      for (float& sum : sums) sum *= global_scale;
    }
  }

  RAGGEDMM_DEVICE void release_sums() {
    isa::fence_tensors_before_sync();
    Config::Cluster::arrive(shared_.sums_empty[state_.slot()], 0, isa::elect_one());
    ++state_.count;
  }

  const Params& params_;
  Config::Shared& shared_;
  Epilogue epilogue_;
  TileMaps<Config> maps_;
  isa::TensorAddress lanes_;
  int strip_;
  device::PipelineState<kSumBuffers> state_;
};

template <class Config, class Epilogue, bool kAdds = false>
RAGGEDMM_DEVICE void unload_tiles(const Params& params, typename Config::Shared& shared,
                                  isa::TensorAddress memory, int warp) {
  typename Config::Queue queue(shared.queue);
  Unloader<Config, Epilogue, kAdds> unloader(params, shared, memory, static_cast<int>(unloader_of(warp)));
  for (Tile tile = queue.pop_as_warp(); tile.rows > 0; tile = queue.pop_as_warp()) unloader.store(tile);
  unloader.drain();  // shared memory must outlive the stores
}

}  // namespace raggedmm::sm100
