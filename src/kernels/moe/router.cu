// A few tokens' whole routing in one launch: the router's product, the choice and the sort.
//
// The blocks of one cluster each multiply a part of the reduction, for some of the experts. The parts and
// their order are those of a larger batch's product, and mma.sync rounds as its wgmma does. After the
// cluster's one barrier, the first block does the rest.
#include "kernels/device/swizzled.cuh"
#include "kernels/isa/mma.cuh"
#include "kernels/isa/thread_copies.cuh"
#include "kernels/moe/route.cuh"
#include "kernels/moe/sort.cuh"

namespace raggedmm::moe {
namespace {

// A panel has a line for each token, and then for each of the block's experts. Either half of shared memory
// takes as many panels as fit, and is filled while the other is multiplied.
class PartProduct {
 public:
  RAGGEDMM_DEVICE PartProduct(const RouterStep& step, uint8_t* memory)
      : step_(step),
        memory_(isa::shared_address(memory)),
        part_(isa::block_index() % step.route.parts),
        depth_(step.hidden / step.route.parts),
        warps_(step.warps_in_block()),
        first_expert_(isa::block_index() / step.route.parts * warps_ * kExperts),
        panel_bytes_((kTokens + warps_ * kExperts) * kLineBytes),
        round_depth_(kHalfBytes / panel_bytes_ * kPanelDepth) {}

  RAGGEDMM_DEVICE void run() {
    load(0, memory_);
    for (int32_t k = 0, half = 0; k < depth_; k += round_depth_, half ^= 1) {
      load(k + round_depth_, memory_ + (half ^ 1) * kHalfBytes);
      isa::wait_for_thread_copies_but<1>();
      isa::sync_block();
      if (warp() < warps_)
        step_.dtype == DType::kFloat16 ? multiply<DType::kFloat16>(k, memory_ + half * kHalfBytes)
                                       : multiply<DType::kBFloat16>(k, memory_ + half * kHalfBytes);
      if (k + round_depth_ < depth_) isa::sync_block();
    }
    if (warp() < warps_) store();
  }

 private:
  static constexpr int kTokens = RouterStep::kMaxTokens;
  static constexpr int kExperts = RouterStep::kWarpExperts;
  static constexpr int kLineBytes = 128;
  static constexpr int kPanelDepth = kLineBytes / sizeof(uint16_t);
  static constexpr int kPieces = kLineBytes / kVectorBytes;
  static constexpr int kHalfBytes = kRouterSharedBytes / 2;

  static RAGGEDMM_DEVICE int warp() { return isa::thread_index() / isa::kWarpSize; }

  [[nodiscard]] RAGGEDMM_DEVICE bool is_gate(int32_t expert) const {
    return step_.gate.data != nullptr && expert == round_up(step_.route.rule.experts, int{kExperts});
  }

  // Null for a line that only reaches sums which are dropped.
  [[nodiscard]] RAGGEDMM_DEVICE const uint16_t* source_of(int32_t line) const {
    const auto row_of = [&](const Matrix& matrix, int32_t row) {
      return static_cast<const uint16_t*>(matrix.data) + row * matrix.row_stride + part_ * depth_;
    };
    if (line < kTokens) return line < step_.route.tokens ? row_of(step_.x, line) : nullptr;
    const int32_t expert = first_expert_ + line - kTokens;
    if (expert < step_.route.rule.experts) return row_of(step_.router, expert);
    return is_gate(expert) ? row_of(step_.gate, 0) : nullptr;
  }

  RAGGEDMM_DEVICE void load(int32_t first_k, isa::SharedAddress to) const {
    const int piece = isa::thread_index() % kPieces;
    const int32_t end = std::min(first_k + round_depth_, depth_);
    for (int32_t line = isa::thread_index() / kPieces; line * kLineBytes < panel_bytes_;
         line += kSortThreads / kPieces) {
      const uint16_t* source = source_of(line);
      isa::SharedAddress own = to + device::swizzled(line, piece * kVectorBytes);
      for (int32_t k = first_k; k < end && source != nullptr; k += kPanelDepth, own += panel_bytes_)
        isa::copy_or_zero(own, source + k + piece * kOctet, k + piece * kOctet < end);
    }
    isa::commit_thread_copies();
  }

  template <DType kDType>
  RAGGEDMM_DEVICE void multiply(int32_t first_k, isa::SharedAddress panel) {
    const int lane = isa::lane_index();
    const uint32_t of_experts =
        device::swizzled(kTokens + warp() * kExperts + lane % 16, lane / 16 * kVectorBytes);
    const uint32_t of_tokens = device::swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2 * kVectorBytes);
#pragma unroll 1
    for (int32_t k = first_k; k < std::min(first_k + round_depth_, depth_);
         k += kPanelDepth, panel += panel_bytes_) {
      uint32_t experts[4][4];
      uint32_t tokens[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        isa::load_matrices(experts[i], panel + (of_experts ^ 32 * i));
        isa::load_matrices(tokens[i], panel + (of_tokens ^ 32 * i));
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) isa::mma<kDType>(sums_[i % 2], experts[i / 2], &tokens[i / 2][i % 2 * 2]);
    }
  }

  RAGGEDMM_DEVICE void store() const {
    const RouteStep& route = step_.route;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int32_t token = i / 4 * 8 + isa::lane_index() % 4 * 2 + i % 2;
      const int32_t expert = first_expert_ + warp() * kExperts + isa::lane_index() / 4 + i / 2 % 2 * 8;
      const bool is_expert = expert < route.rule.experts;
      const Matrix& to = is_expert ? route.logits.matrix : route.gate_logits;
      if (token < route.tokens && (is_expert || is_gate(expert)))
        static_cast<float*>(to.data)[to.offset(part_, token, is_expert ? expert : 0)] = sums_[i / 4][i % 4];
    }
  }

  const RouterStep& step_;
  isa::SharedAddress memory_;
  int32_t part_, depth_, warps_, first_expert_, panel_bytes_, round_depth_;
  float sums_[2][4] = {};
};

__global__ void __launch_bounds__(kSortThreads, 1)
    router(const __grid_constant__ isa::KernelParameter<RouterStep> step) {
  if constexpr (isa::kArchitecture >= 90) {
    uint8_t* memory = &isa::shared_storage<uint8_t>();
    const RouteStep& route = step.route;
    isa::wait_for_previous_kernel();
    isa::let_next_kernel_launch();
    PartProduct(step, memory).run();
    isa::sync_cluster();
    if (isa::block_index() > 0) return;

    const int32_t* counts =
        route_tokens(route, memory, routing_warps(route.rule, kRouterSharedBytes), 0, route.tokens);
    for (int32_t expert = isa::thread_index(); expert < route.rule.experts && route.counts != nullptr;
         expert += kSortThreads)
      route.counts[expert] = counts[expert];
    if (!step.sorts) return;
    isa::sync_block();
    sort_chunk<DType::kFloat32>(step.sort, isa::shared_storage<Counts>(),
                                {0, step.sort.gather.routing.pairs()});
  }
}

}  // namespace

const void* router_kernel() { return reinterpret_cast<const void*>(&router); }

}  // namespace raggedmm::moe
