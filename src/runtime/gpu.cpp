#include "runtime/gpu.hpp"

#include <algorithm>

#include "portable/fp32_gemm.hpp"
#include "portable/write_words.hpp"
#include "runtime/cuda.hpp"
#include "runtime/device.hpp"
#include "runtime/operands.hpp"
#include "runtime/tensor_map_cache.hpp"
#include "sm90/params.hpp"

namespace raggedmm::runtime {
namespace {

TensorMap cached_map(TensorMapSpec spec, int32_t l2_promotion_bytes, int32_t device) {
  static TensorMapCache cache(&encode_tensor_map);
  spec.l2_promotion_bytes = l2_promotion_bytes;
  spec.device = device;
  return cache.get(spec);
}

// Writes the tile counter's zero, and after it the sizes that were passed by value.
template <int kCapacity>
void fill_workspace(void* workspace, int32_t words, const GroupSizes& sizes, void* stream) {
  const Kernel kernel{portable::write_words_kernel<kCapacity>(), portable::kWriteWordsThreads};
  portable::WordsParams<kCapacity> params{};
  for (int32_t done = 0; done < words; done += kCapacity) {
    params.destination = static_cast<int32_t*>(workspace) + done;
    params.count = std::min(kCapacity, words - done);
    for (int32_t i = 0; i < params.count; ++i) {
      const int32_t group = done + i - kWordsBeforeSizes;
      params.words[i] = group < 0 ? 0 : static_cast<int32_t>(sizes[group]);
    }
    launch(kernel, 1, &params, stream);
  }
}

void set_tensor_maps(const Request& request, const Choice& choice, sm90::Params& params) {
  const Problem& problem = request.problem;
  const sm90::Geometry& geometry = kVariants[choice.variant].geometry;
  if (problem.shape.has_products()) {
    params.left = cached_map(Operand::left_of(problem).map_spec(geometry.left, geometry.left_box_rows()),
                             choice.left.l2_promotion_bytes, request.device);
    params.right = cached_map(Operand::right_of(problem).map_spec(geometry.right, sm90::kStripColumns),
                              choice.right.l2_promotion_bytes, request.device);
  }
  if (choice.store_path != sm90::StorePath::kScatter) {
    params.out =
        cached_map(out_map_spec(problem, geometry.staged_rows(problem.out_dtype)), 0, request.device);
  }
}

}  // namespace

std::span<const Variant> built_variants() { return kVariants; }

void enqueue_grouped_mm(const Request& request, const Choice& choice, void* workspace, void* stream) {
  if (!request.problem.shape.has_output()) return;
  const DeviceGuard guard(request.device);
  Device& device = Device::get(request.device);
  const Kernel kernel = device.kernel(choice.variant);
  const int blocks = grid_size(request, choice, device.sm_count());

  auto* words = static_cast<int32_t*>(workspace);
  Problem problem = request.problem;
  if (request.sizes_by_value) problem.sizes = {words + kWordsBeforeSizes, 1, false, problem.sizes.cumulative};
  if (choice.workspace_words <= portable::kFewWords) {
    fill_workspace<portable::kFewWords>(words, choice.workspace_words, request.problem.sizes, stream);
  } else {
    fill_workspace<portable::kManyWords>(words, choice.workspace_words, request.problem.sizes, stream);
  }

  if (kVariants[choice.variant].is_fp32()) {
    portable::Fp32Params params{problem, choice.tile_shape, device.error_word()};
    launch(kernel, blocks, &params, stream);
    return;
  }
  sm90::Params params{.problem = problem,
                      .tile_shape = choice.tile_shape,
                      .left_policy = choice.left.policy,
                      .right_policy = choice.right.policy,
                      .out_policy = choice.out_policy,
                      .tile_counter = choice.draws_tiles ? words : nullptr,
                      .error_word = device.error_word(),
                      .store_path = choice.store_path};
  set_tensor_maps(request, choice, params);
  launch(kernel, blocks, &params, stream);
}

void check_device_errors() { Device::check_errors(); }

}  // namespace raggedmm::runtime
