#include "runtime/gpu.hpp"

#include "pipeline/params.hpp"
#include "runtime/cuda.hpp"
#include "runtime/launcher.hpp"
#include "runtime/operands.hpp"
#include "runtime/preamble.hpp"
#include "runtime/send_bytes.hpp"
#include "runtime/tensor_map_cache.hpp"

namespace raggedmm::runtime {
namespace {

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
    params.right = map_of(Side::kRight, choice.right);
  }
  if (problem.has_up) params.up = map_of(Side::kUp, choice.right);
  if (request.fusion == Fusion::kNone && choice.store_path != pipeline::StorePath::kScatter) {
    params.out =
        cached_map(out_map_spec(problem, geometry.staged_rows(problem.out_dtype)), 0, request.device);
  }
}

}  // namespace

std::span<const Variant> built_variants() { return kVariants; }

void enqueue_grouped_mm(const Request& request, const Choice& choice, void* workspace, void* stream) {
  if (!request.problem.shape.has_output()) return;
  const Launcher launcher({request.device, stream, request.tuning.max_sms});
  const Kernel kernel = launcher.kernel(choice.variant);
  const int blocks = grid_size(choice, launcher.sm_count());

  Problem problem = request.problem;
  OperandScales scales = request.scales;
  std::byte* preamble = static_cast<std::byte*>(workspace) + choice.slot_bytes;
  if (choice.sent_bytes > 0)
    send_bytes(preamble, pack_preamble(request, preamble, problem, scales), launcher);

  if (kVariants[choice.variant].is_portable()) {
    portable::Params params{problem, choice.tile_shape,      launcher.error_word(),
                            scales,  choice.left.is_k_major, choice.right.is_k_major};
    launcher.launch(kernel, blocks, &params);
    return;
  }
  int32_t* tile_counter = choice.sent_bytes > 0 ? reinterpret_cast<int32_t*>(preamble) : request.tile_counter;
  pipeline::Params params{.problem = problem,
                          .tile_shape = choice.tile_shape,
                          .left_policy = choice.left.policy,
                          .right_policy = choice.right.policy,
                          .out_policy = choice.out_policy,
                          .tile_counter = choice.draws_tiles ? tile_counter : nullptr,
                          .map_slots = choice.slot_bytes > 0 ? workspace : nullptr,
                          .error_word = launcher.error_word(),
                          .store_path = choice.store_path,
                          .starts_early = request.starts_early && choice.sent_bytes == 0};
  set_tensor_maps(request, choice, params);
  if (problem.right_format != Format::kNone) {
    pipeline::QuantizedParams quantized{params, scales, choice.are_scales_skewed, request.step.activation,
                                        request.out_scales};
    launcher.launch(kernel, blocks, &quantized);
  } else if (request.fusion != Fusion::kNone) {
    pipeline::FusedParams fused{params, request.step, request.left_rows};
    launcher.launch(kernel, blocks, &fused);
  } else {
    launcher.launch(kernel, blocks, &params);
  }
}

void enqueue_value(std::span<const std::byte> value, void* destination, const Stream& stream) {
  send_bytes(destination, value, Launcher(stream));
}

void check_device_errors() { Device::check_errors(); }

}  // namespace raggedmm::runtime
