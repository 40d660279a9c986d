// Sorting pairs by expert, and gathering their tokens, in one launch for all but large batches.
#include "kernels/moe/gather.cuh"
#include "kernels/moe/sort.cuh"

namespace raggedmm::moe {
namespace {

__global__ void __launch_bounds__(kSortThreads, 1)
    count(const __grid_constant__ isa::KernelParameter<SortStep> step) {
  auto& counts = isa::shared_storage<Counts>();
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  for (int32_t window = 0; window <= step.gather.routing.experts; window += kSortThreads) {
    count_pairs(step, counts, window, own_chunk(step.gather.routing.tokens, step.gather.routing.top_k), 0);
    if (const int32_t expert = window + isa::thread_index(); expert <= step.gather.routing.experts)
      step.chunk_counts[expert * SortStep::kMaxChunks + isa::block_index()] =
          counts.others[isa::thread_index()];
  }
}

template <DType kDType>
__global__ void __launch_bounds__(kSortThreads, 1)
    sort(const __grid_constant__ isa::KernelParameter<SortStep> step) {
  auto& counts = isa::shared_storage<Counts>();
  const Span chunk = own_chunk(step.gather.routing.tokens, step.gather.routing.top_k);
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  sort_chunk<kDType>(step, counts, chunk);
  if (step.gather.rows.data == nullptr || chunk.begin == chunk.end) return;
  const int32_t top_k = step.gather.routing.top_k;
  const int32_t stretches = stretches_in(step.gather.columns, kDType);
  for (int32_t item = isa::thread_index() / isa::kWarpSize;
       item < (chunk.end - chunk.begin) / top_k * stretches; item += kSortThreads / isa::kWarpSize)
    gather_stretch<kDType>(step.gather, chunk.begin / top_k + item / stretches, item % stretches);
}

}  // namespace

const void* count_kernel() { return reinterpret_cast<const void*>(&count); }

const void* sort_kernel(DType dtype) {
  return device::kernel_for(dtype, [](auto type) { return &sort<decltype(type)::value>; });
}

}  // namespace raggedmm::moe
