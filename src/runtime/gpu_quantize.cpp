// Launches of the steps on quantized tensors.
#include <algorithm>

#include "quantize/kernels.hpp"
#include "runtime/cuda.hpp"
#include "runtime/device.hpp"
#include "runtime/gpu.hpp"

namespace raggedmm::runtime {
namespace {

using namespace quantized;

int at_most_a_grid(int64_t blocks) { return static_cast<int>(std::min(blocks, kMaxBlocks)); }

// A warp for each stretch.
template <class Step>
void launch_over_stretches(const void* function, Step step, const Stream& stream) {
  const int64_t stretches = int64_t{step.extents.all_rows()} * ceil_div(step.extents.columns, kStretch);
  if (stretches > 0)
    launch({function, kThreads}, at_most_a_grid(ceil_div<int64_t>(stretches, kWarps)), &step, stream.handle);
}

void launch_over_large_blocks(const void* function, QuantizeStep step, const Stream& stream) {
  const Format format = step.format();
  const int64_t blocks = int64_t{step.extents.groups} * blocks_in(step.extents.rows, block_rows(format)) *
                         blocks_in(step.extents.columns, block_columns(format));
  const int32_t stretch = 32 * kPiece * 8 / size_of(step.dtype);  // what a warp keeps in registers
  const int warps =
      format == Format::kFp8Squares ? kWarps : std::clamp(ceil_div(step.extents.columns, stretch), 1, kWarps);
  if (blocks > 0) launch({function, 32 * warps, kSharedBytes}, at_most_a_grid(blocks), &step, stream.handle);
}

// Takes the matrices from `first` on that fit in one launch, and moves `first` and `byte` past them.
template <int kCapacity>
void transform_some(const TransformStep& step, size_t& first, int32_t& byte, const Stream& stream) {
  TransformParams<kCapacity> params{step.buffer, step.pointers + first, 0, {}};
  int32_t blocks = 0;
  for (; params.count < kCapacity && first < step.tensors.size(); ++params.count, ++first) {
    const ScaleMatrix matrix = step.matrix(first);
    params.entries[params.count] = {matrix, blocks, byte};
    blocks += matrix.columns == 0 ? 1 : std::max(matrix.row_blocks(), 1);
    byte += static_cast<int32_t>(matrix.row_blocks() * matrix.row_block_bytes());
  }
  launch({transform_kernel<kCapacity>(), kAtomRows}, blocks, &params, stream.handle);
}

}  // namespace

void enqueue(const QuantizeStep& step, const Stream& stream) {
  if (step.extents.groups == 0) return;
  const CurrentDevice device(stream.device);
  QuantizeStep params = step;
  params.error_word = device->error_word();
  if (step.finds_tensor_scale()) {
    launch({partial_maxima_kernel(step.dtype), kThreads, kSharedBytes},
           step.extents.groups * step.partial_maxima_in_group(), &params, stream.handle);
    launch({tensor_scale_kernel(), kThreads, kSharedBytes}, at_most_a_grid(step.extents.groups), &params,
           stream.handle);
  }
  const void* function = quantize_kernel(step.dtype, step.format());
  has_large_blocks(step.format()) ? launch_over_large_blocks(function, params, stream)
                                  : launch_over_stretches(function, params, stream);
}

void enqueue(const DequantizeStep& step, const Stream& stream) {
  const CurrentDevice device(stream.device);
  launch_over_stretches(dequantize_kernel(step.dtype), step, stream);
}

void enqueue(const PrepareStep& step, const Stream& stream) {
  const CurrentDevice device(stream.device);
  launch_over_stretches(prepare_kernel(), step, stream);
}

void enqueue(const SwizzleStep& step, const Stream& stream) {
  if (step.row_blocks() == 0 || step.source.columns == 0) return;
  const CurrentDevice device(stream.device);
  SwizzleStep params = step;
  params.error_word = device->error_word();
  launch({swizzle_kernel(), kAtomRows}, static_cast<int>(step.row_blocks()), &params, stream.handle);
}

void enqueue(const TransformStep& step, const Stream& stream) {
  const CurrentDevice device(stream.device);
  int32_t byte = 0;
  for (size_t first = 0; first < step.tensors.size();) {
    step.tensors.size() - first <= kShortList ? transform_some<kShortList>(step, first, byte, stream)
                                              : transform_some<kLongList>(step, first, byte, stream);
  }
}

}  // namespace raggedmm::runtime
