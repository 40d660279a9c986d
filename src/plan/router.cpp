#include "plan/router.hpp"

#include <bit>

namespace raggedmm::plan {

int32_t router_parts(int32_t hidden) {
  constexpr int32_t kShortestPart = 512;
  int32_t parts = RouteStep::kMaxParts;
  while (parts > 1 && (hidden / parts < kShortestPart || hidden % (parts * kOctet) != 0)) parts /= 2;
  return parts;
}

// One cluster's SMs would take longer to read a large router than a second launch does.
bool cut_router(RouterStep& step, const Request& products) {
  constexpr int32_t kMostBytesInClusterBlock = 96 * 1024;
  constexpr int32_t kMostTokens = 64;  // each block of them reads the router anew
  const RouteStep& route = step.route;
  if (!products.on_gpu || products.backend != Backend::kSm90 || size_of(step.dtype) != 2 ||
      route.tokens > kMostTokens || step.depth == 0 || step.depth % kOctet != 0 ||
      step.depth > RouterStep::kMaxSharedBytes) {
    return false;
  }
  const auto bytes = [&] { return int64_t{step.lines()} * step.line_bytes(); };
  const int32_t warps =
      ceil_div(route.rule.experts, int{RouterStep::kWarpExperts}) + (step.gate.data != nullptr ? 1 : 0);
  step.blocks = RouterStep::kClusterSize;
  step.multiplying_warps = ceil_div(warps, step.blocks / route.parts);
  step.token_bits =
      static_cast<int32_t>(std::bit_width<uint32_t>((route.tokens - 1) / RouterStep::kBlockTokens));
  step.routes = step.token_bits == 0 && step.multiplying_warps <= RouterStep::kWarps &&
                bytes() <= kMostBytesInClusterBlock;
  if (!step.routes) {
    step.blocks = warps * route.parts << step.token_bits;
    step.multiplying_warps = 1;
  }
  const int32_t max_sms = products.tuning.max_sms;
  return bytes() <= RouterStep::kMaxSharedBytes && (max_sms == 0 || max_sms >= step.blocks);
}

}  // namespace raggedmm::plan
