// Launches of the layer's steps.
#include <algorithm>

#include "moe/kernels.hpp"
#include "runtime/cuda.hpp"
#include "runtime/device.hpp"
#include "runtime/gpu.hpp"

namespace raggedmm::runtime {
namespace {

using moe::kThreads;
using moe::kWarps;

// One launch, with a block for every `items_in_block` items, unless there are none.
template <class Params>
void launch_over(const void* function, Params params, int64_t items, int64_t items_in_block,
                 const Stream& stream) {
  constexpr int64_t kMaxBlocks = 1 << 22;  // so that threads are numbered in 32 bits
  if (items == 0) return;
  const DeviceGuard guard(stream.device);
  Device::get(stream.device);  // names a GPU that has no kernels
  launch({function, kThreads}, static_cast<int>(std::min(ceil_div(items, items_in_block), kMaxBlocks)),
         &params, stream.handle);
}

int64_t vectors_in(int32_t columns, DType dtype) {
  return ceil_div(columns, moe::kVectorBytes / size_of(dtype));
}

}  // namespace

void enqueue(const SortStep& step, const Stream& stream) {
  const DeviceGuard guard(stream.device);
  Device::get(stream.device);
  SortStep params = step;
  // Without a gather, a block has little to do for each pair.
  const int32_t pairs_worth_a_block = step.gather.rows.data != nullptr ? 1 : 64;
  const int32_t chunks =
      step.chunk_counts != nullptr
          ? SortStep::kMaxChunks
          : std::clamp(ceil_div(step.gather.routing.pairs(), pairs_worth_a_block), 1, SortStep::kMaxChunks);
  if (step.chunk_counts != nullptr)
    launch({moe::count_kernel(), moe::kSortThreads, moe::kSortSharedBytes}, chunks, &params, stream.handle);
  launch({moe::sort_kernel(step.gather.dtype), moe::kSortThreads, moe::kSortSharedBytes}, chunks, &params,
         stream.handle);
}

void enqueue(const LabelStep& step, const Stream& stream) {
  const DeviceGuard guard(stream.device);
  const moe::LabelParams params{step, Device::get(stream.device).error_word()};
  launch_over(moe::label_kernel(step.groups.input_dtype), params, step.routing.tokens,
              int64_t{kWarps} * moe::kLabelledRows, stream);
}

void enqueue(const GatherStep& step, const Stream& stream) {
  if (step.rows.data != nullptr)
    launch_over(moe::gather_kernel(step.dtype), step, step.routing.pairs(), kWarps, stream);
}

void enqueue(const CombineStep& step, const Stream& stream) {
  launch_over(moe::combine_kernel(step.dtype), step,
              step.routing.tokens * vectors_in(step.columns, step.dtype), kThreads, stream);
}

void enqueue(const DotStep& step, const Stream& stream) {
  launch_over(moe::dot_kernel(step.dtype), step, step.routing.pairs(), kWarps, stream);
}

void enqueue(const ActivationStep& step, const Stream& stream) {
  constexpr int64_t kFeaturesInBlock = 8192;
  launch_over(moe::activation_kernel(step.dtype), step, int64_t{step.rows} * step.features, kFeaturesInBlock,
              stream);
}

}  // namespace raggedmm::runtime
