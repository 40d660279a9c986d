// The relay: the issuer's twin in a pair's second block. Once its own stage and scales have landed, it
// arrives at the first block's barrier for that stage. So each block's loads count on barriers of its own, as
// on Hopper.
#pragma once

#include <cstdint>

#include "kernels/gemm/sm100/config.cuh"

namespace raggedmm::sm100 {

// Calls before_stage() and after_tile() for what else must land.
template <class Config, class BeforeStage, class AfterTile>
RAGGEDMM_DEVICE void relay_stages(const Params& params, typename Config::Shared& shared,
                                  const BeforeStage& before_stage, const AfterTile& after_tile) {
  typename Config::Queue queue(shared.queue);
  typename Config::Ring::Consumer ring(shared.ring);
  for (Tile tile = queue.pop_as_warp(); tile.rows > 0; tile = queue.pop_as_warp()) {
#pragma unroll 1
    for (int32_t block = Config::stage_count(params, tile); block > 0; --block) {
      before_stage();
      ring.wait(Config::stage_bytes(tile.rows));
      isa::arrive_in_block(ring.template slot<0>().full, 0, isa::elect_one());
    }
    after_tile();
  }
}

template <class Config>
RAGGEDMM_DEVICE void relay_tiles(const Params& params, typename Config::Shared& shared) {
  if constexpr (Config::kIsBlockScaled) {
    typename Config::ScaleRing::Reader scales(shared.scales);
    const auto left_to_the_issuer = [](isa::Barrier& /*empty*/) {};
    const auto wait_for_scales = [&] {
      scales.wait();
      if (scales.starts_chunk()) {
        isa::fence_shared_for_async();
        isa::release_shared_to_cluster();
      }
      scales.advance(Config::kLinesInStage, left_to_the_issuer);
    };
    relay_stages<Config>(params, shared, wait_for_scales, [&] { scales.end_tile(left_to_the_issuer); });
  } else {
    relay_stages<Config>(params, shared, [] {}, [] {});
  }
}

}  // namespace raggedmm::sm100
