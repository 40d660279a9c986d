// A few tokens' product with the router and, after a cluster's one barrier, their routing.
//
// The parts of the reduction and their order are those of a larger batch's product, and mma.sync rounds as
// its wgmma does.
#include "kernels/isa/mma.cuh"
#include "kernels/isa/thread_copies.cuh"
#include "kernels/moe/route.cuh"

namespace raggedmm::moe {
namespace {

class PartProduct {
 public:
  RAGGEDMM_DEVICE PartProduct(const RouterStep& step, uint8_t* memory)
      : step_(step), memory_(isa::shared_address(memory)) {
    const int32_t others = isa::block_index() >> step.token_bits;
    first_token_ = (isa::block_index() - (others << step.token_bits)) * kTokens;
    part_ = others & (step.route.parts - 1);
    first_expert_ = (others >> isa::lowest_set_bit(step.route.parts)) * step.multiplying_warps * kExperts;
  }

  // Unlike a load, this need not wait for the previous kernel.
  RAGGEDMM_DEVICE void prefetch() const {
    constexpr int kCacheLine = 128 / sizeof(uint16_t);
    for_own_rows([&](int32_t /*line*/, const uint16_t* row) {
#pragma unroll 1
      for (int32_t k = isa::lane_index() * kCacheLine; k < step_.depth; k += isa::kWarpSize * kCacheLine)
        isa::prefetch_line(row + k);
    });
  }

  RAGGEDMM_DEVICE void run() const {
    if (first_token_ + warp() < step_.route.tokens) load(warp(), row_of(step_.x, first_token_ + warp()));
    for_own_rows([&](int32_t line, const uint16_t* row) { load(line, row); });
    isa::wait_for_thread_copies();
    isa::sync_block();
    if (warp() >= step_.multiplying_warps) return;
    float sums[2][4] = {};
    step_.dtype == DType::kFloat16 ? multiply<DType::kFloat16>(sums) : multiply<DType::kBFloat16>(sums);
    store(sums);
  }

 private:
  static constexpr int kTokens = RouterStep::kBlockTokens;
  static constexpr int kExperts = RouterStep::kWarpExperts;
  static_assert(kTokens == RouterStep::kWarps);

  static RAGGEDMM_DEVICE int warp() { return isa::thread_index() / isa::kWarpSize; }

  [[nodiscard]] RAGGEDMM_DEVICE bool is_gate(int32_t expert) const {
    return step_.gate.data != nullptr && expert == round_up(step_.route.rule.experts, int{kExperts});
  }

  [[nodiscard]] RAGGEDMM_DEVICE const uint16_t* row_of(const Matrix& matrix, int32_t row) const {
    return static_cast<const uint16_t*>(matrix.data) + row * matrix.row_stride + int64_t{part_} * step_.depth;
  }

  // A warp brings every 16th row of weights. Lines without one only reach sums that are dropped.
  template <class Visitor>
  RAGGEDMM_DEVICE void for_own_rows(const Visitor& visit) const {
    int32_t line = kTokens + warp();
    int32_t expert = first_expert_ + warp();
    const uint16_t* row = row_of(step_.router, expert);
#pragma unroll 1
    for (; line < step_.lines() && expert < step_.route.rule.experts + kExperts;
         line += kExperts, expert += kExperts) {
      if (expert < step_.route.rule.experts || is_gate(expert))
        visit(line, is_gate(expert) ? row_of(step_.gate, 0) : row);
      row += kExperts * step_.router.row_stride;
    }
  }

  RAGGEDMM_DEVICE void load(int32_t line, const uint16_t* row) const {
    const isa::SharedAddress to = memory_ + line * step_.line_bytes();
#pragma unroll 1
    for (int32_t k = isa::lane_index() * kOctet; k < round_up(step_.depth, int{RouterStep::kStepDepth});
         k += isa::kWarpSize * kOctet)
      isa::copy_or_zero(to + k * sizeof(uint16_t), row + k, k < step_.depth);
  }

  template <DType kDType>
  RAGGEDMM_DEVICE void multiply(float (&sums)[2][4]) const {
    const int lane = isa::lane_index();
    const isa::SharedAddress of_experts =
        memory_ + (kTokens + warp() * kExperts + lane % 16) * step_.line_bytes() + lane / 16 * kVectorBytes;
    const isa::SharedAddress of_tokens =
        memory_ + (lane / 16 * 8 + lane % 8) * step_.line_bytes() + lane / 8 % 2 * kVectorBytes;
    // Several steps are loaded at once, as only the MMAs need wait for each other.
    const auto add = [&]<int kSteps>(int32_t k) {
      uint32_t experts[kSteps][4];
      uint32_t tokens[kSteps][4];
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const uint32_t offset = (k + i * RouterStep::kStepDepth) * sizeof(uint16_t);
        isa::load_matrices(experts[i], of_experts + offset);
        isa::load_matrices(tokens[i], of_tokens + offset);
      }
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i)
        isa::mma<kDType>(sums[i % 2], experts[i / 2], &tokens[i / 2][i % 2 * 2]);
    };
    constexpr int kAtOnce = 8;
    int32_t k = 0;
#pragma unroll 1
    for (; k + kAtOnce * RouterStep::kStepDepth <= step_.depth; k += kAtOnce * RouterStep::kStepDepth)
      add.template operator()<kAtOnce>(k);
#pragma unroll 1
    for (; k < step_.depth; k += RouterStep::kStepDepth) add.template operator()<1>(k);
  }

  RAGGEDMM_DEVICE void store(const float (&sums)[2][4]) const {
    const RouteStep& route = step_.route;
    const int32_t first_token = first_token_ + isa::lane_index() % 4 * 2;
    const int32_t first_expert = first_expert_ + warp() * kExperts + isa::lane_index() / 4;
    const bool of_gate = is_gate(first_expert);
    const Matrix to = of_gate ? route.gate_logits : route.logits.matrix;
    float* first =
        static_cast<float*>(to.data) + to.offset(part_, first_token, 0) + (of_gate ? 0 : first_expert);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int token = i / 4 * 8 + i % 2;
      const int expert = i / 2 % 2 * 8;
      if (first_token + token < route.tokens &&
          (of_gate ? expert == 0 : first_expert + expert < route.rule.experts))
        first[token * to.row_stride + expert] = sums[i / 4][i % 4];
    }
  }

  const RouterStep& step_;
  isa::SharedAddress memory_;
  int32_t first_token_, part_, first_expert_;
};

__global__ void __launch_bounds__(RouterStep::kWarps* isa::kWarpSize, 1)
    router(const __grid_constant__ isa::KernelParameter<RouterStep> step) {
  if constexpr (isa::kArchitecture >= 90) {
    uint8_t* memory = &isa::shared_storage<uint8_t>();
    const RouteStep& route = step.route;
    const PartProduct product(step, memory);
    product.prefetch();
    const int32_t expert = isa::block_index() * isa::block_size() + isa::thread_index();
    const auto prefetch = [&](const Values& bias) {
      if (bias.matrix.data != nullptr && expert < route.rule.experts)
        isa::prefetch_line(bias.matrix.moved(bias.dtype, 0, expert).data);
    };
    prefetch(route.bias);
    prefetch(route.choice_bias);
    isa::wait_for_previous_kernel();
    isa::let_next_kernel_launch();
    if (route.counts != nullptr && expert < route.rule.experts) route.counts[expert] = 0;
    product.run();
    if (!step.routes) return;
    isa::sync_block();  // the routing takes the same memory
    route_chunk(route, memory, [] { isa::sync_cluster(); });
  }
}

}  // namespace

const void* router_kernel() { return reinterpret_cast<const void*>(&router); }

}  // namespace raggedmm::moe
