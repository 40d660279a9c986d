// Sorting pairs by expert, and gathering their tokens, in one launch for all but large batches.
//
// Each block sorts one chunk of the pairs. A pair's row is the number of pairs that went to lower experts,
// plus the number of earlier pairs that went to its own. Blocks never wait for each other: each counts for
// itself.
#include "kernels/device/scan.cuh"
#include "kernels/isa/memory.cuh"
#include "kernels/moe/gather.cuh"

namespace raggedmm::moe {
namespace {

// The experts are counted a window at a time, one for each thread. Skipped pairs count as one more expert.
struct Counts {
  int32_t earlier[kSortThreads];  // pairs before this block's chunk; then, the next row to give out
  int32_t others[kSortThreads];   // the rest; then, where the expert's rows end
  int32_t warp_totals[kSortThreads / isa::kWarpSize];
};
static_assert(sizeof(Counts) == kSortSharedBytes);

RAGGEDMM_DEVICE bool is_in_window(int32_t slot) { return slot >= 0 && slot < kSortThreads; }

RAGGEDMM_DEVICE void clear(Counts& counts) {
  counts.earlier[isa::thread_index()] = 0;
  counts.others[isa::thread_index()] = 0;
  isa::sync_block();
}

RAGGEDMM_DEVICE void count_pairs(const SortStep& step, Counts& counts, int32_t window, Span pairs,
                                 uint32_t first_own) {
  constexpr int kInFlight = 4;
  const auto end = static_cast<uint32_t>(pairs.end);
  clear(counts);
  for (uint32_t first = pairs.begin + isa::thread_index(); first < end; first += kInFlight * kSortThreads) {
    int32_t slots[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      slots[i] = step.gather.routing.expert_of(std::min(first + i * kSortThreads, end - 1)) - window;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t pair = first + i * kSortThreads;
      if (pair < end && is_in_window(slots[i]))
        isa::atomic_increment(&(pair < first_own ? counts.earlier : counts.others)[slots[i]]);
    }
  }
  isa::sync_block();
}

// The table is [experts + 1, kMaxChunks], with a column written for each block. A warp sums a line of it.
RAGGEDMM_DEVICE void count_chunks(const SortStep& step, Counts& counts, int32_t window) {
  constexpr int kChunksInLane = SortStep::kMaxChunks / isa::kWarpSize;
  struct alignas(16) Entries {
    int32_t of_chunk[kChunksInLane];
  };
  clear(counts);
  const int32_t slots = std::min(step.gather.routing.experts + 1 - window, int{kSortThreads});
#pragma unroll 4
  for (int32_t slot = isa::thread_index() / isa::kWarpSize; slot < slots;
       slot += kSortThreads / isa::kWarpSize) {
    const Entries entries = reinterpret_cast<const Entries*>(
        step.chunk_counts)[(window + slot) * isa::kWarpSize + isa::lane_index()];
    int32_t earlier = 0;
    int32_t others = 0;
#pragma unroll
    for (int i = 0; i < kChunksInLane; ++i) {
      const int chunk = isa::lane_index() * kChunksInLane + i;
      if (chunk < isa::block_count()) (chunk < isa::block_index() ? earlier : others) += entries.of_chunk[i];
    }
    counts.earlier[slot] = isa::sum_over_warp(earlier);
    counts.others[slot] = isa::sum_over_warp(others);
  }
  isa::sync_block();
}

// Turns the counts into rows, from `first_row` on. Returns where the window's rows end.
RAGGEDMM_DEVICE int32_t scan_counts(const SortStep& step, Counts& counts, int32_t window, int32_t first_row) {
  const int thread = isa::thread_index();
  const int32_t others = counts.others[thread];
  const int32_t total = counts.earlier[thread] + others;
  const int32_t within_warp = device::inclusive_sum(total);
  if (isa::lane_index() == isa::kWarpSize - 1) counts.warp_totals[thread / isa::kWarpSize] = within_warp;
  isa::sync_block();
  const int32_t warp_total = counts.warp_totals[isa::lane_index()];
  const int32_t end = first_row + within_warp +
                      isa::sum_over_warp(isa::lane_index() < thread / isa::kWarpSize ? warp_total : 0);
  const Routing& routing = step.gather.routing;
  const bool is_expert = window + thread < routing.experts;
  const int32_t begin =
      step.slab_rows > 0 ? std::min(window + thread, routing.experts) * step.slab_rows : end - total;
  const int32_t taken = step.slab_rows > 0 ? std::min(total, step.slab_rows) : total;
  counts.earlier[thread] = begin + total - others;
  counts.others[thread] = std::min(begin + (is_expert ? taken : 0), routing.rows);
  if (isa::block_index() == 0 && is_expert) step.ends[window + thread] = counts.others[thread];
  isa::sync_block();
  return first_row + isa::sum_over_warp(warp_total);
}

// The warps take turns, in order, so that the sort is stable.
RAGGEDMM_DEVICE int32_t next_row_of(Counts& counts, int32_t slot, int32_t pairs_left) {
  int32_t row = 0;
  for (int turn = 0; turn < kSortThreads && turn < pairs_left; turn += isa::kWarpSize) {
    if (isa::thread_index() - isa::lane_index() == turn) {
      const uint32_t alike = isa::lanes_with_same(slot);
      if (is_in_window(slot))
        row = counts.earlier[slot] + isa::count_set_bits(alike & ((1U << isa::lane_index()) - 1));
      isa::sync_warp();
      if (is_in_window(slot) && alike >> isa::lane_index() == 1) counts.earlier[slot] = row + 1;
    }
    isa::sync_block();
  }
  return row;
}

template <DType kDType>
RAGGEDMM_DEVICE void place_pairs(const SortStep& step, Counts& counts, int32_t window, Span chunk) {
  const Routing& routing = step.gather.routing;
  for (int32_t first = chunk.begin; first < chunk.end; first += kSortThreads) {
    const int32_t pair = std::min(first + isa::thread_index(), chunk.end - 1);
    const int32_t expert = step.gather.routing.expert_of(pair);
    const float weight = routing.weight_of_row != nullptr
                             ? weight_of<kDType>(step.weights, pair / routing.top_k, pair % routing.top_k)
                             : 0;
    const int32_t slot = first + isa::thread_index() < chunk.end ? expert - window : -1;
    int32_t row = next_row_of(counts, slot, chunk.end - first);
    if (!is_in_window(slot)) continue;
    const bool is_skipped = expert == routing.experts;
    if (!is_skipped && row >= counts.others[slot]) row = kDroppedPair;
    if (const uint32_t errors = row == kDroppedPair ? kOverflow : routing.errors_of(pair); errors != 0)
      isa::atomic_or(step.error_word, errors);
    record(routing, pair, row, expert, is_skipped, weight);
    if (routing.end_of_row != nullptr && routing.has(row)) routing.end_of_row[row] = counts.others[slot];
  }
  isa::sync_block();
}

template <DType kDType>
RAGGEDMM_DEVICE void sort_chunk(const SortStep& step, Counts& counts, Span chunk) {
  if (isa::block_index() == 0 && isa::thread_index() < kTileCounters)
    step.tile_counters[isa::thread_index()] = 0;
  int32_t first_row = 0;
  for (int32_t window = 0; window <= step.gather.routing.experts; window += kSortThreads) {
    if (step.chunk_counts != nullptr) {
      count_chunks(step, counts, window);
    } else {
      count_pairs(step, counts, window, {0, step.gather.routing.pairs()}, chunk.begin);
    }
    first_row = scan_counts(step, counts, window, first_row);
    place_pairs<kDType>(step, counts, window, chunk);
  }
}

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
