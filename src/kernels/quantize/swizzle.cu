// Scales into the 128x4 swizzle: one matrix, its groups, or a list that travels in the kernel's arguments.
#include "core/device_errors.hpp"
#include "core/schedule.hpp"
#include "kernels/device/scan.cuh"
#include "kernels/isa/memory.cuh"
#include "kernels/quantize/kernels.hpp"

namespace raggedmm::quantized {
namespace {

struct RowBlock {
  ScaleMatrix matrix;
  int32_t index;
};

// This block's share of a matrix whose rows are in groups. Each warp finds it for itself.
RAGGEDMM_DEVICE RowBlock find_in_groups(const SwizzleStep& step) {
  const SpanRule rule{step.source.rows, true};
  const auto extend = [&](int32_t end, int32_t value) { return rule.extend(end, value); };
  RowBlock found{step.source.slice(0, 0), 0};
  for (int32_t window = 0, start = 0; window < step.groups; window += isa::kWarpSize) {
    const int32_t group = window + isa::lane_index();
    const int64_t value = group < step.groups ? step.offsets[group] : 0;
    const int32_t end = extend(start, device::inclusive_scan(rule.clamp(value), extend));
    const int32_t below = isa::shuffle_up(end, 1);
    const int32_t begin = isa::lane_index() == 0 ? start : below;
    if (group < step.groups && value != end && isa::block_index() == 0)
      isa::atomic_or(step.error_word, kBadOffsets);
    const int32_t index = isa::block_index() - (begin / kAtomRows + group);
    if (const uint32_t owners = isa::ballot(index >= 0 && index < ceil_div(end - begin, kAtomRows));
        owners != 0) {
      const int owner = isa::lowest_set_bit(owners);
      found = {step.source.slice(isa::shuffle(begin, owner), isa::shuffle(end, owner)),
               isa::shuffle(index, owner)};
    }
    start = isa::shuffle(end, isa::kWarpSize - 1);
  }
  return found;
}

__global__ void __launch_bounds__(kAtomRows)
    swizzle(const __grid_constant__ isa::KernelParameter<SwizzleStep> step) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  const int32_t in_slab = step.source.row_blocks();
  const RowBlock own = step.offsets.data != nullptr
                           ? find_in_groups(step)
                           : RowBlock{step.slab(isa::block_index() / in_slab), isa::block_index() % in_slab};
  own.matrix.swizzle_line(own.index, isa::thread_index(),
                          step.out + isa::block_index() * step.source.row_block_bytes());
}

template <int kCapacity>
__global__ void __launch_bounds__(kAtomRows)
    transform(const __grid_constant__ isa::KernelParameter<TransformParams<kCapacity>> params) {
  int32_t first = 0;
  for (int32_t past = params.count; past - first > 1;) {
    const int32_t middle = (first + past) / 2;
    (params.entries[middle].first_block <= isa::block_index() ? first : past) = middle;
  }
  const auto& entry = params.entries[first];
  const int32_t row_block = isa::block_index() - entry.first_block;
  uint8_t* start = params.buffer + entry.first_byte;
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  if (row_block == 0 && isa::thread_index() == 0) params.pointers[first] = start;
  if (entry.matrix.rows > 0)
    entry.matrix.swizzle_line(row_block, isa::thread_index(),
                              start + row_block * entry.matrix.row_block_bytes());
}

}  // namespace

const void* swizzle_kernel() { return reinterpret_cast<const void*>(&swizzle); }

template <int kCapacity>
const void* transform_kernel() {
  return reinterpret_cast<const void*>(&transform<kCapacity>);
}

template const void* transform_kernel<kShortList>();
template const void* transform_kernel<kLongList>();

}  // namespace raggedmm::quantized
