// Launches of the router's steps.
#include <algorithm>

#include "backends/gpu/steps.hpp"
#include "kernels/moe/kernels.hpp"

namespace raggedmm::gpu {

void enqueue(const RouteStep& step, const Launcher& launcher) {
  // Few tokens take one block, which counts for itself. Several blocks add to counts that are first cleared.
  constexpr int32_t kTokensWorthALaunch = 64;
  constexpr int32_t kFewestTokensInBlock = 4;
  const bool is_alone = step.counts != nullptr && step.tokens <= kTokensWorthALaunch;
  int64_t wanted =
      is_alone ? 1 : std::min(ceil_div(step.tokens, kFewestTokensInBlock), 2 * launcher.sm_count());
  if (step.chunk_counts != nullptr) wanted = SortStep::kMaxChunks;
  const int blocks = launcher.allowed_blocks(wanted);
  if (blocks == 0) return;
  RouteStep params = step;
  if (blocks > 1 && step.counts != nullptr)
    launcher.launch({"clear", moe::clear_counts_kernel(), moe::kThreads}, 1, &params);

  const int warps =
      std::clamp(ceil_div(step.tokens, blocks), 1, moe::routing_warps(step.rule, moe::kRouteSharedBytes));
  Kernel kernel{"route", moe::route_kernel(), 32 * warps, moe::kRouteSharedBytes};
  launcher.allow_shared_memory(Device::Large::kRoute, kernel);
  kernel.shared_bytes = moe::routing_bytes(step.rule, warps);
  launcher.launch(kernel, blocks, &params);
}

void enqueue(const RouterStep& step, const Launcher& launcher) {
  const Kernel kernel{"router", moe::router_kernel(), moe::kSortThreads, moe::kRouterSharedBytes,
                      RouterStep::kBlocks};
  launcher.allow_shared_memory(Device::Large::kRouter, kernel);
  RouterStep params = step;
  params.sort.error_word = launcher.error_word();
  launcher.launch(kernel, RouterStep::kBlocks, &params);
}

void enqueue(const RouteGradientStep& step, const Launcher& launcher) {
  if (step.tokens == 0) return;
  RouteGradientStep params = step;
  launcher.launch({"route_gradient", moe::route_gradient_kernel(), moe::kThreads},
                  launcher.allowed_blocks(ceil_div(step.tokens, moe::kWarps)), &params);
}

}  // namespace raggedmm::gpu
