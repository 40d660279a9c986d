#include "runtime/launcher.hpp"

#include <array>

namespace raggedmm::runtime {

void Launcher::launch(const Kernel& kernel, int blocks, void* params) const {
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(kernel.cluster_size), 1, 1};
  cudaLaunchConfig_t config{.gridDim = dim3(blocks),
                            .blockDim = dim3(kernel.threads),
                            .dynamicSmemBytes = static_cast<size_t>(kernel.shared_bytes),
                            .stream = static_cast<cudaStream_t>(stream_),
                            .attrs = attributes.data(),
                            .numAttrs = kernel.cluster_size > 1 ? 2U : 1U};
  if (!device_.starts_kernels_early()) config.numAttrs = 0;
  check_cuda(cudaLaunchKernelExC(&config, kernel.function, &params), "a kernel launch");
}

}  // namespace raggedmm::runtime
