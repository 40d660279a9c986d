// The consumers: the warpgroups that take each tile through a mainloop and an epilogue.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/device/static_switch.cuh"
#include "kernels/gemm/pipeline/epilogue_16bit.cuh"
#include "kernels/gemm/pipeline/epilogue_columns.cuh"
#include "kernels/gemm/pipeline/epilogue_fp32.cuh"
#include "kernels/gemm/pipeline/handover_epilogue.cuh"
#include "kernels/gemm/pipeline/listed_maps.cuh"
#include "kernels/gemm/sm90/across_expanders.cuh"
#include "kernels/gemm/sm90/across_integers.cuh"
#include "kernels/gemm/sm90/activating_epilogue.cuh"
#include "kernels/gemm/sm90/config.cuh"
#include "kernels/gemm/sm90/expanding_mainloop.cuh"
#include "kernels/gemm/sm90/fp8_mainloop.cuh"
#include "kernels/gemm/sm90/integer_expander.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"
#include "kernels/gemm/sm90/nibble_fp8_mainloop.cuh"
#include "kernels/gemm/sm90/ragged_epilogue.cuh"
#include "kernels/gemm/sm90/tail.cuh"
#include "kernels/gemm/sm90/tall_epilogue.cuh"

namespace raggedmm::sm90 {

template <class Config, class Loop, class Epilogue, bool kMayAdd = false>
RAGGEDMM_DEVICE void compute_tiles(const Params& params, typename Config::Shared& shared, int warp) {
  const Problem& problem = params.problem;
  const int warpgroup = warp / 4;
  typename Config::Queue queue(shared.queue);
  typename Config::Ring::Consumer ring(shared.ring);
  Loop mainloop(params, shared, ring, warpgroup);
  Tail<Config, std::is_same_v<Epilogue, EpilogueFp32<Config>>, kMayAdd> tail(params, shared, ring, warpgroup);
  Epilogue epilogue(params, shared, warp);
  const auto meanwhile = [&](bool is_last_block) { epilogue.advance(is_last_block); };
  TileMaps<Config> maps(params, shared);
  // The slot of the last tile's map will be rewritten for a later tile.
  const auto free_old_map = [&] {
    if (problem.out.list != nullptr) epilogue.drain();
  };

  for (Tile tile = queue.pop_as_warp(); tile.rows > 0; tile = queue.pop_as_warp()) {
    maps.next();
    const Strip strip{maps.out(), Config::slab_in(problem.out, tile),
                      Config::strip_column(problem, tile, warpgroup), tile.first_row, tile.rows};
    if (tile.depth == 0) epilogue.advance(true);
    if (strip.column >= tile.columns) {
      mainloop.skip(tile, meanwhile);
      tail.skip(tile);
      free_old_map();
      epilogue.accept_nothing(strip);
      continue;
    }
    const Bias<Config> bias(problem,
                            Config::has_up(problem) && warpgroup == 1 ? problem.up_bias : problem.bias, tile,
                            strip.column);
    // The MMA's N is an immediate, so each height has its own loop. The sums must not outlive the branch:
    // ptxas would copy them, and spill.
    constexpr int kStep = kMayAdd ? Config::kFp32RowStep : Epilogue::kRowStep;
    const auto steps = static_cast<int>(ceil_div<uint32_t>(tile.rows, kStep));
    device::static_switch<1, Config::kMaxRows / kStep + 1>(steps, [&](auto step_count) {
      float sums[decltype(step_count)::value * kStep / 2] = {};
      mainloop.multiply(tile, sums, meanwhile);
      tail.add_to(tile, sums);
      free_old_map();
      epilogue.accept(tile, strip, sums, bias);
    });
  }
  epilogue.advance(true);
  epilogue.drain();  // shared memory must outlive the stores
}

template <class Config, class Epilogue>
RAGGEDMM_DEVICE void compute_tall_tiles(const Params& params, typename Config::Shared& shared, int warp) {
  typename Config::Queue queue(shared.queue);
  TallMainloop<Config> mainloop(params, shared, warp / 4);
  Epilogue epilogue(params, shared, warp);

  for (Tile tile = queue.pop_as_warp(); tile.rows > 0; tile = queue.pop_as_warp()) {
    const bool has_sums =
        warp / 4 * kMmaRows < tile.rows && Config::strip_column(params.problem, tile, 0) < tile.columns;
    if constexpr (Config::kRaggedDepth) epilogue.begin(tile, has_sums);
    if (!has_sums) {
      epilogue.send_staged();
      mainloop.skip(tile);
      continue;
    }
    TallSums sums = {};
    mainloop.multiply(tile, sums, [&] { epilogue.send_staged(); });
    epilogue.accept(tile, sums);
  }
  epilogue.send_staged();
  epilogue.drain();  // shared memory must outlive the stores
}

// Any mainloop whose tokens lie on the MMA's N goes with any of these epilogues.
template <class Config, class Loop>
RAGGEDMM_DEVICE void compute_with(const Params& params, typename Config::Shared& shared, int warp) {
  if constexpr (Config::kHasEpilogueWarps) {
    compute_tiles<Config, Loop, HandoverEpilogue<Config>>(params, shared, warp);
  } else if constexpr (Config::kExpandsAcross) {
    compute_tiles<Config, Loop, Epilogue16Bit<Config>>(params, shared, warp);
  } else if (Config::kCanStoreColumns && params.store_path == StorePath::kColumns) {
    if constexpr (Config::kCanStoreColumns)
      compute_tiles<Config, Loop, EpilogueColumns<Config>>(params, shared, warp);
  } else if (params.store_path != StorePath::k16Bit) {
    compute_tiles<Config, Loop, EpilogueFp32<Config>, Config::kCanLoadOldFp32>(params, shared, warp);
  } else if (!Config::kCanLoadOld || !params.loads_old_output) {
    compute_tiles<Config, Loop, Epilogue16Bit<Config>>(params, shared, warp);
  } else if constexpr (Config::kCanLoadOld) {
    // It has loops of its own, as a jump over its code would cost the others misses in the instruction cache.
    compute_tiles<Config, Loop, Epilogue16Bit<Config>, true>(params, shared, warp);
  }
}

template <class Config, class Expander>
RAGGEDMM_DEVICE void expand_tiles(const Params& params, typename Config::Shared& shared, int warp) {
  compute_with<Config, ExpandingMainloop<Config, Expander>>(params, shared, warp);
}

template <class Config, Format kFormat, bool kIsPrepared>
using ExpanderOfNibbles =
    std::conditional_t<Config::kExpandsAcross, AcrossNibbleExpander<Config, kFormat, kIsPrepared>,
                       NibbleExpander<Config, kFormat, kIsPrepared>>;

template <class Config, Format kFormat>
RAGGEDMM_DEVICE void expand_nibbles(const Params& params, typename Config::Shared& shared, int warp) {
  params.scales.right.is_prepared
      ? expand_tiles<Config, ExpanderOfNibbles<Config, kFormat, true>>(params, shared, warp)
      : expand_tiles<Config, ExpanderOfNibbles<Config, kFormat, false>>(params, shared, warp);
}

template <class Config>
RAGGEDMM_DEVICE void expand_integers(const Params& params, typename Config::Shared& shared, int warp) {
  if constexpr (Config::kExpandsAcross) {
    expand_tiles<Config, AcrossIntegerExpander<Config>>(params, shared, warp);
  } else {
    using enum ScaleKind;
    const ScaleKind kind = kind_of<Config::kDType>(params.scales.right);
    if constexpr (Config::kDType == DType::kBFloat16) {
      if (kind == kSimple)
        return expand_tiles<Config, IntegerExpander<Config, kSimple>>(params, shared, warp);
    }
    if constexpr (Config::kClusterSize == 1) {  // tall tiles hide the longest loop behind their MMAs
      if (kind == kNative)
        return expand_tiles<Config, IntegerExpander<Config, kNative>>(params, shared, warp);
    }
    expand_tiles<Config, IntegerExpander<Config, kAny>>(params, shared, warp);
  }
}

// Picks the mainloop.
template <class Config>
RAGGEDMM_DEVICE void consume(const Params& params, typename Config::Shared& shared, int warp) {
  if constexpr (Config::kHasRaggedCodes) {
    compute_tall_tiles<Config, RaggedEpilogue<Config>>(params, shared, warp);
  } else if constexpr (Config::kMethod == Method::kTallFp8) {
    using Epilogue = std::conditional_t<Config::kQuantizes, ActivatingEpilogue<Config>, TallEpilogue<Config>>;
    compute_tall_tiles<Config, Epilogue>(params, shared, warp);
  } else if constexpr (Config::kMethod == Method::kFp8) {
    compute_with<Config, Fp8Mainloop<Config>>(params, shared, warp);
  } else if constexpr (Config::kMethod == Method::kNibblesToFp8) {
    compute_with<Config, NibbleFp8Mainloop<Config>>(params, shared, warp);
  } else if constexpr (Config::kHasIntegers) {
    expand_integers<Config>(params, shared, warp);
  } else if constexpr (Config::kExpandsAcross && !Config::kRightHasNibbles) {
    has_square_blocks(params.scales.right.format) || has_one_scale(params.scales.right.format)
        ? expand_tiles<Config, AcrossByteExpander<Config, true>>(params, shared, warp)
        : expand_tiles<Config, AcrossByteExpander<Config, false>>(params, shared, warp);
  } else if constexpr (Config::kMethod == Method::kExpandBytes) {
    has_byte_scales(params.scales.right.format)
        ? expand_tiles<Config, ByteExpander<Config, true>>(params, shared, warp)
        : expand_tiles<Config, ByteExpander<Config, false>>(params, shared, warp);
  } else if constexpr (Config::kMethod == Method::kExpandNibbles) {
    params.scales.right.format == Format::kMxFp4
        ? expand_nibbles<Config, Format::kMxFp4>(params, shared, warp)
        : expand_nibbles<Config, Format::kNvFp4>(params, shared, warp);
  } else {
    compute_with<Config, Mainloop<Config>>(params, shared, warp);
  }
}

}  // namespace raggedmm::sm90
