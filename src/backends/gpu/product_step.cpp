// The launch of a GEMM kernel, with its tensor maps.
#include "backends/gpu/cuda.hpp"
#include "backends/gpu/steps.hpp"
#include "backends/gpu/tensor_map_cache.hpp"
#include "kernels/gemm/pipeline/params.hpp"
#include "plan/operands.hpp"
#include "plan/streaming.hpp"

namespace raggedmm::gpu {
namespace {

using namespace plan;

TensorMap cached_map(TensorMapSpec spec, int32_t l2_promotion_bytes, int32_t device) {
  static TensorMapCache cache(&encode_tensor_map);
  spec.l2_promotion_bytes = l2_promotion_bytes;
  spec.device = device;
  return cache.get(spec);
}

void set_tensor_maps(const Request& request, const Choice& choice, pipeline::Params& params) {
  const Problem& problem = request.problem;
  const pipeline::Geometry& geometry = kVariants[choice.variant].geometry;
  const auto map_of = [&](Side side, const OperandChoice& operand) {
    return cached_map(operand_map_spec(problem, side, geometry), operand.l2_promotion_bytes, request.device);
  };
  if (problem.shape.has_products()) {
    if (request.left_rows == nullptr) params.left = map_of(Side::kLeft, choice.left);
    if (geometry.loads_strips()) params.right = map_of(Side::kRight, choice.right);
  }
  if (problem.has_up && geometry.loads_strips()) params.up = map_of(Side::kUp, choice.right);
  if (params.rank > 0) {
    const Problem part = request.low_rank_part().problem;
    const auto own_map = [&](Side side) {
      return cached_map(low_rank_map_spec(part, side, geometry), 0, request.device);
    };
    params.low_rank_left = own_map(Side::kLeft);
    params.low_rank_right = own_map(Side::kRight);
    if (problem.has_up) params.low_rank_up = own_map(Side::kUp);
  }
  if (request.fusion == Fusion::kNone && is_by_tma(choice.store_path)) {
    const auto out_map = [&](int rows) { return cached_map(out_map_spec(problem, rows), 0, request.device); };
    params.out = out_map(geometry.staged_rows(problem.out_dtype));
    if (problem.accumulate)
      params.old = out_map(pipeline::old_rows_in_stage(problem.out_dtype == DType::kFloat32));
  }
}

streaming::Product with_maps(const ProductStep& step) {
  streaming::Product product = streaming_product(step.request, step.choice);
  for (const Side side : {Side::kRight, Side::kUp}) {
    product.weights[side == Side::kUp ? 1 : 0] =
        cached_map(weights_map_spec(product.problem, side, streaming::kStripFeatures),
                   step.choice.right.l2_promotion_bytes, step.request.device);
  }
  return product;
}

// A companion goes first, as it can start before the routing is known.
void enqueue_streaming(const ProductStep& step, const Launcher& launcher) {
  Choice choice = step.choice;
  streaming::Params params{.cluster_size = choice.cluster_size, .error_word = launcher.error_word()};
  int32_t earlier_tiles = 0;
  if (step.companion != nullptr) {
    const streaming::Product& first = params.products[params.product_count++] = with_maps(*step.companion);
    earlier_tiles = ceil_div(first.problem.shape.rows, first.tile_shape.max_rows) *
                    ceil_div(first.problem.shape.columns, first.tile_shape.columns);
    choice.max_blocks += std::min(earlier_tiles, 1 << 20) * choice.cluster_size;
  }
  const int blocks = grid_size(choice, launcher.sm_count());
  streaming::Product& own = params.products[params.product_count++] = with_maps(step);
  own.first_cluster = earlier_tiles % (blocks / choice.cluster_size);
  Kernel kernel = launcher.kernel(choice.variant);
  kernel.cluster_size = choice.cluster_size;
  launcher.launch(kernel, blocks, &params);
}

}  // namespace

void enqueue(const ProductStep& step, const Launcher& launcher) {
  const auto& [request, choice, map_slots, companion] = step;
  if (kVariants[choice.variant].abilities.streams) {
    enqueue_streaming(step, launcher);
    return;
  }
  const Kernel kernel = launcher.kernel(choice.variant);
  const int blocks = grid_size(choice, launcher.sm_count());
  if (kVariants[choice.variant].is_portable()) {
    portable::Params params{request.problem, choice.tile_shape,      launcher.error_word(),
                            request.scales,  choice.left.is_k_major, choice.right.is_k_major,
                            request.step};
    launcher.launch(kernel, blocks, &params);
    return;
  }
  pipeline::Params params{.problem = request.problem,
                          .rank = request.problem.shape.has_products() ? request.low_rank.rank : 0,
                          .tile_shape = choice.tile_shape,
                          .left_policy = choice.left.policy,
                          .right_policy = choice.right.policy,
                          .out_policy = choice.out_policy,
                          .tile_counter = choice.draws_tiles ? request.tile_counter : nullptr,
                          .map_slots = map_slots,
                          .error_word = launcher.error_word(),
                          .store_path = choice.store_path,
                          .loads_old_output = choice.loads_old_output,
                          .starts_early = request.starts_early,
                          .step = request.step,
                          .left_rows = request.left_rows,
                          .out_scales = request.out_scales,
                          .out_rounding = request.out_rounding,
                          .scales = request.scales,
                          .staging = choice.staging,
                          .are_scales_skewed = choice.are_scales_skewed,
                          .out_global_scale = request.out_global_scale};
  set_tensor_maps(request, choice, params);
  launcher.launch(kernel, blocks, &params);
}

}  // namespace raggedmm::gpu
