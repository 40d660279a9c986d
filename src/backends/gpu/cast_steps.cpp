// Launches of the steps of FP8 training.
#include "backends/gpu/steps.hpp"
#include "kernels/quantize/kernels.hpp"

namespace raggedmm::gpu {

using namespace quantized;

void enqueue(const BlockRowsStep& step, const Launcher& launcher) {
  BlockRowsStep params = step;
  params.error_word = launcher.error_word();
  launcher.launch({"block_rows", block_rows_kernel(), kThreads}, 1, &params);
}

void enqueue(const CastStep& step, const Launcher& launcher) {
  if (step.squares() == 0) return;
  CastStep params = step;
  launcher.launch({"cast", cast_kernel(step.is_mx()), kThreads, cast_shared_bytes(1)},
                  launcher.allowed_blocks(step.squares()), &params);
}

void enqueue(const GradientCastStep& step, const Launcher& launcher) {
  const int64_t squares = int64_t{step.blocks.count} * ceil_div(step.step.features, kFp8Block);
  if (squares == 0) return;
  const Kernel kernel{"gradient_cast", gradient_cast_kernel(), kThreads, cast_shared_bytes(kGradientSquares)};
  launcher.allow_shared_memory(Device::Large::kGradientCast, kernel);
  GradientCastStep params = step;
  launcher.launch(kernel, launcher.allowed_blocks(squares), &params);
}

}  // namespace raggedmm::gpu
