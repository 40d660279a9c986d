// Launches of the router's steps.
#include <algorithm>
#include <bit>

#include "backends/gpu/steps.hpp"
#include "kernels/moe/kernels.hpp"

namespace raggedmm::gpu {
namespace {

// A block's warps split into a team for each of its tokens, as far as they and its memory go.
void form_teams(RouteStep& step, int blocks, int warps) {
  constexpr int kMostBarriers = 15;  // a team of one warp needs none
  const int32_t of_block = moe::routing_bytes(step.rule, 0);
  const int teams = std::clamp(
      ceil_div(step.tokens, blocks), 1,
      std::min((moe::kRouteSharedBytes - of_block) / (moe::routing_bytes(step.rule, 1) - of_block), warps));
  const auto useful = std::bit_ceil<uint32_t>(ceil_div(step.rule.experts, 32));
  step.team_bits =
      teams > kMostBarriers ? 0 : std::countr_zero(std::min(std::bit_floor<uint32_t>(warps / teams), useful));
  step.teams = teams;
}

}  // namespace

void enqueue(const RouteStep& step, const Launcher& launcher) {
  // Few tokens take one block, which counts for itself. Several blocks add to counts that are first cleared.
  constexpr int32_t kTokensWorthALaunch = 64;
  const bool must_clear = step.counts != nullptr && !step.are_counts_clear;
  int64_t wanted =
      must_clear && step.tokens <= kTokensWorthALaunch ? 1 : std::min(step.tokens, launcher.sm_count());
  if (step.chunk_counts != nullptr) wanted = SortStep::kMaxChunks;
  const int blocks = launcher.allowed_blocks(wanted);
  if (blocks == 0) return;
  RouteStep params = step;
  if (blocks > 1 && must_clear)
    launcher.launch({"clear", moe::clear_counts_kernel(), moe::kThreads}, 1, &params);

  form_teams(params, blocks, moe::kSortThreads / 32);
  Kernel kernel{"route", moe::route_kernel(), 32 * params.teams << params.team_bits, moe::kRouteSharedBytes};
  launcher.allow_shared_memory(Device::Large::kRoute, kernel);
  kernel.shared_bytes = moe::routing_bytes(step.rule, params.teams);
  launcher.launch(kernel, blocks, &params);
}

void enqueue(const RouterStep& step, const Launcher& launcher) {
  Kernel kernel{"router", moe::router_kernel(), 32 * RouterStep::kWarps, RouterStep::kMaxSharedBytes,
                step.routes ? RouterStep::kClusterSize : 1};
  launcher.allow_shared_memory(Device::Large::kRouter, kernel);
  RouterStep params = step;
  form_teams(params.route, step.blocks, RouterStep::kWarps);
  kernel.shared_bytes = std::max(step.lines() * step.line_bytes(),
                                 step.routes ? moe::routing_bytes(step.route.rule, params.route.teams) : 0);
  launcher.launch(kernel, step.blocks, &params);
}

void enqueue(const RouteGradientStep& step, const Launcher& launcher) {
  if (step.tokens == 0) return;
  RouteGradientStep params = step;
  launcher.launch({"route_gradient", moe::route_gradient_kernel(), moe::kThreads},
                  launcher.allowed_blocks(ceil_div(step.tokens, moe::kWarps)), &params);
}

}  // namespace raggedmm::gpu
