#include "plan/router.hpp"

#include <cstdlib>

namespace raggedmm::plan {

int32_t router_parts(int32_t hidden) {
  constexpr int32_t kShortestPart = 512;
  int32_t parts = RouterStep::kBlocks;
  while (parts > 1 && (hidden / parts < kShortestPart || hidden % (parts * kOctet) != 0)) parts /= 2;
  return parts;
}

// The fused kernel reads the whole router through one cluster's SMs.
bool fuses_router(const RouterStep& step, const Request& products) {
  constexpr int kMostWarps = 32;
  const int64_t kMostWeights = std::getenv("RM_ROUTER") ? std::atoi(std::getenv("RM_ROUTER")) : 1 << 21;
  const int32_t max_sms = products.tuning.max_sms;
  return products.on_gpu && products.backend == Backend::kSm90 && size_of(step.dtype) == 2 &&
         step.route.tokens <= RouterStep::kMaxTokens && step.hidden > 0 && step.hidden % kOctet == 0 &&
         step.warps_in_block() <= kMostWarps &&
         int64_t{step.route.rule.experts} * step.hidden <= kMostWeights &&
         (max_sms == 0 || max_sms >= RouterStep::kBlocks);
}

}  // namespace raggedmm::plan
