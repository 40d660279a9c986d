#include "backends/gpu/launcher.hpp"

#include <array>

#include "core/launch_observer.hpp"

namespace raggedmm::gpu {

void Launcher::launch(const Kernel& kernel, int blocks, void* params) const {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  // A kernel that starts early would wait on the SMs that are to stay free.
  if (device_.starts_kernels_early() && !leaves_sms_free()) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (kernel.cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(kernel.cluster_size), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(blocks),
                                  .blockDim = dim3(kernel.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(kernel.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream_.handle),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  report_launch(kernel.name, blocks);
  check_cuda(cudaLaunchKernelExC(&config, kernel.function, &params), "a kernel launch");
}

}  // namespace raggedmm::gpu
