// From tokens to rows whose places are known.
#include "kernels/moe/gather.cuh"

namespace raggedmm::moe {
namespace {

template <DType kDType>
__global__ void __launch_bounds__(kMostThreads, 1)
    gather(const __grid_constant__ isa::KernelParameter<GatherStep> step) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  device::for_each_item(
      step.routing.tokens, stretches_in(step.columns, kDType),
      [&](int32_t token, int32_t stretch) { gather_stretch<kDType>(step, token, stretch); });
}

}  // namespace

const void* gather_kernel(DType dtype) {
  return device::kernel_for(dtype, [](auto type) { return &gather<decltype(type)::value>; });
}

}  // namespace raggedmm::moe
