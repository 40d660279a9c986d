// Launches of the steps on quantized tensors.
#include <algorithm>

#include "backends/gpu/steps.hpp"
#include "kernels/quantize/kernels.hpp"

namespace raggedmm::gpu {
namespace {

using namespace quantized;

// A warp for each stretch.
template <class Step>
void launch_over_stretches(const char* name, const void* function, Step step, const Launcher& launcher) {
  const int64_t stretches = int64_t{step.extents.all_rows()} * ceil_div(step.extents.columns, kStretch);
  if (stretches > 0)
    launcher.launch({name, function, kThreads, kSharedBytes},
                    launcher.allowed_blocks(ceil_div<int64_t>(stretches, kWarps)), &step);
}

void launch_over_large_blocks(const void* function, QuantizeStep step, const Launcher& launcher) {
  const Format format = step.format();
  const int64_t blocks = int64_t{step.extents.groups} * blocks_in(step.extents.rows, block_rows(format)) *
                         blocks_in(step.extents.columns, block_columns(format));
  const int32_t stretch = 32 * kPiece * 8 / size_of(step.dtype);  // what a warp keeps in registers
  const int warps =
      has_square_blocks(format) ? kWarps : std::clamp(ceil_div(step.extents.columns, stretch), 1, kWarps);
  if (blocks > 0)
    launcher.launch({"quantize", function, 32 * warps, kSharedBytes}, launcher.allowed_blocks(blocks), &step);
}

// Takes the matrices from `first` on that fit in one launch, and moves `first` and `byte` past them.
template <int kCapacity>
void transform_some(const TransformStep& step, size_t& first, int32_t& byte, const Launcher& launcher) {
  TransformParams<kCapacity> params{step.buffer, step.pointers + first, 0, {}};
  int32_t blocks = 0;
  for (; params.count < kCapacity && first < step.tensors.size(); ++params.count, ++first) {
    const ScaleMatrix matrix = step.matrix(first);
    params.entries[params.count] = {matrix, blocks, byte};
    blocks += matrix.columns == 0 ? 1 : std::max(matrix.row_blocks(), 1);
    byte += static_cast<int32_t>(matrix.row_blocks() * matrix.row_block_bytes());
  }
  launcher.launch({"transform", transform_kernel<kCapacity>(), kAtomRows}, blocks, &params);
}

}  // namespace

void enqueue(const QuantizeStep& step, const Launcher& launcher) {
  if (step.extents.groups == 0) return;
  if (step.pre.gate.data != nullptr) {
    enqueue_with_activation(step, launcher);
    return;
  }
  QuantizeStep params = step;
  params.error_word = launcher.error_word();
  if (step.tensor_scales != nullptr) {
    launcher.launch({"partial_maxima", partial_maxima_kernel(step.dtype), kThreads, kSharedBytes},
                    step.extents.groups * step.partial_maxima_in_group(), &params);
    launcher.launch({"tensor_scale", tensor_scale_kernel(), kThreads, kSharedBytes},
                    launcher.allowed_blocks(step.extents.groups), &params);
  }
  if (is_integer(step.format())) {
    launch_over_stretches("quantize", integers_kernel(step.dtype), params, launcher);
    return;
  }
  const void* function = quantize_kernel(step.dtype, step.format());
  has_large_blocks(step.format()) ? launch_over_large_blocks(function, params, launcher)
                                  : launch_over_stretches("quantize", function, params, launcher);
}

void enqueue(const DequantizeStep& step, const Launcher& launcher) {
  launch_over_stretches("dequantize", dequantize_kernel(step.dtype), step, launcher);
}

void enqueue(const PrepareStep& step, const Launcher& launcher) {
  launch_over_stretches("prepare", prepare_kernel(), step, launcher);
}

void enqueue(const SwizzleStep& step, const Launcher& launcher) {
  if (step.row_blocks() == 0 || step.source.columns == 0) return;
  SwizzleStep params = step;
  params.error_word = launcher.error_word();
  launcher.launch({"swizzle", swizzle_kernel(), kAtomRows}, static_cast<int>(step.row_blocks()), &params);
}

void enqueue(const TransformStep& step, const Launcher& launcher) {
  int32_t byte = 0;
  for (size_t first = 0; first < step.tensors.size();) {
    step.tensors.size() - first <= kShortList ? transform_some<kShortList>(step, first, byte, launcher)
                                              : transform_some<kLongList>(step, first, byte, launcher);
  }
}

}  // namespace raggedmm::gpu
