// Launches of the layer's steps.
#include <algorithm>

#include "backends/gpu/steps.hpp"
#include "kernels/moe/kernels.hpp"

namespace raggedmm::gpu {
namespace {

using moe::kThreads;
using moe::kWarps;

// One launch, with a block of kThreads for every `items_in_block` items, unless there are none. Blocks that
// must be fewer get all of the kernel's threads.
template <class Params>
void launch_over(Kernel kernel, Params params, int64_t items, int64_t items_in_block,
                 const Launcher& launcher) {
  if (items == 0) return;
  const int64_t wanted = ceil_div(items, items_in_block);
  const int blocks = launcher.allowed_blocks(wanted);
  if (blocks == wanted || !launcher.leaves_sms_free()) kernel.threads = kThreads;
  launcher.launch(kernel, blocks, &params);
}

}  // namespace

void enqueue(const SortStep& step, const Launcher& launcher) {
  // The sort's few blocks would copy a large batch more slowly than a kernel of its own.
  constexpr int64_t kMaxGatheredElements = 1 << 25;
  const Routing& routing = step.gather.routing;
  const bool gathers_apart = int64_t{routing.pairs()} * step.gather.columns > kMaxGatheredElements;
  SortStep params = step;
  params.error_word = launcher.error_word();
  if (gathers_apart) params.gather.rows = {};
  // Without a gather, a block has little to do for each pair.
  constexpr int32_t kPairsWorthABlock = 64;
  const int32_t wanted =
      params.gather.rows.data != nullptr ? routing.tokens : ceil_div(routing.pairs(), kPairsWorthABlock);
  const int32_t chunks = launcher.allowed_blocks(
      step.chunk_counts != nullptr ? SortStep::kMaxChunks : std::clamp(wanted, 1, SortStep::kMaxChunks));
  if (step.chunk_counts != nullptr && !step.is_counted)
    launcher.launch({"count", moe::count_kernel(), moe::kSortThreads, moe::kSortSharedBytes}, chunks,
                    &params);
  launcher.launch({"sort", moe::sort_kernel(step.gather.dtype), moe::kSortThreads, moe::kSortSharedBytes},
                  chunks, &params);
  if (gathers_apart) enqueue(step.gather, launcher);
}

void enqueue(const LabelStep& step, const Launcher& launcher) {
  const moe::LabelParams params{step, launcher.error_word()};
  launch_over({"label", moe::label_kernel(step.groups.input_dtype), kThreads}, params, step.routing.tokens,
              int64_t{kWarps} * moe::kLabelledRows, launcher);
}

void enqueue(const GatherStep& step, const Launcher& launcher) {
  if (step.rows.data == nullptr) return;
  launch_over({"gather", moe::gather_kernel(step.dtype), moe::kMostThreads}, step,
              int64_t{step.routing.tokens} * moe::stretches_in(step.columns, step.dtype), kWarps, launcher);
}

void enqueue(const GatherCodesStep& step, const Launcher& launcher) {
  launch_over({"gather", moe::gather_codes_kernel(), moe::kMostThreads}, step, step.routing.pairs(), kWarps,
              launcher);
}

void enqueue(const CombineStep& step, const Launcher& launcher) {
  constexpr int64_t kMostShortWarps = 2048;
  const auto warps = [&](bool is_short) {
    return int64_t{step.routing.tokens} *
           moe::stretches_in(step.columns, step.dtype, moe::combined_vectors(is_short));
  };
  const bool is_short = warps(true) <= kMostShortWarps;
  CombineStep params = step;
  params.error_word = launcher.error_word();
  launch_over({"combine", moe::combine_kernel(step.dtype, is_short), moe::most_combine_threads(is_short)},
              params, warps(is_short), kWarps, launcher);
}

void enqueue(const DotStep& step, const Launcher& launcher) {
  launch_over({"dot", moe::dot_kernel(step.dtype), moe::kMostThreads}, step, step.routing.pairs(),
              kThreads / moe::kDotLanes, launcher);
}

void enqueue(const ActivationStep& step, const Launcher& launcher) {
  constexpr int64_t kFeaturesInBlock = 8192;
  launch_over({"activation", moe::activation_kernel(step.dtype), moe::kMostThreads}, step,
              int64_t{step.rows} * step.features, kFeaturesInBlock, launcher);
}

void enqueue_with_activation(const QuantizeStep& step, const Launcher& launcher) {
  launch_over({"activation", moe::activation_codes_kernel(), moe::kMostActivationCodesThreads}, step,
              int64_t{step.extents.rows} * ceil_div(step.extents.columns, moe::kQuantizedFeatures), kWarps,
              launcher);
}

void enqueue(const CopyStep& step, const Launcher& launcher) {
  launch_over({"copy", moe::copy_kernel(step.dtype), moe::kMostThreads}, step,
              int64_t{step.groups} * step.rows * ceil_div(step.columns, moe::kCopiedElements), kThreads,
              launcher);
}

}  // namespace raggedmm::gpu
