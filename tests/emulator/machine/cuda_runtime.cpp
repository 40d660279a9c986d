// The CUDA runtime and driver, as far as the library calls them. There is one GPU, whose memory is the
// host's, and a launch returns when its kernel is done.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "backends/gpu/launcher.hpp"
#include "machine/cluster.hpp"
#include "machine/control.hpp"
#include "machine/tma.hpp"

namespace emulator {
namespace {

constexpr int kSms = 4;
constexpr int kMaxSharedBytes = 227 * 1024;

struct Gpu {
  std::mutex mutex;
  uint64_t seed = 0;
  std::map<const void*, const void*> substitutes;
};

Gpu& gpu() {
  static Gpu one;
  return one;
}

thread_local std::string last_fault;

int major_version() {
  const char* name = std::getenv("EMULATED_GPU");
  return name != nullptr && std::string_view(name) == "sm100" ? 10 : 9;
}

// NOLINTNEXTLINE(misc-const-correctness): the signature is the driver's
CUresult encode_tiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* base,
                      const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* /*steps*/, CUtensorMapInterleave /*interleave*/,
                      CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                      CUtensorMapFloatOOBfill /*fill*/) {
  const std::map<CUtensorMapDataType, uint16_t> sizes = {{CU_TENSOR_MAP_DATA_TYPE_UINT8, 1},
                                                         {CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2},
                                                         {CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2},
                                                         {CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 4}};
  if (rank < 1 || rank > 5) return CUDA_ERROR_INVALID_VALUE;
  Map map{.base = base,
          .rank = static_cast<uint16_t>(rank),
          .element_bytes = sizes.at(type),
          .swizzle_bytes = static_cast<uint16_t>(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16 << swizzle),
          .is_float32 = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32};
  std::copy_n(extents, rank, map.extents.begin());
  std::copy_n(strides, rank - 1, map.strides.begin());
  std::copy_n(box, rank, map.box.begin());
  std::memcpy(encoded, &map, sizeof map);
  return CUDA_SUCCESS;
}

CUresult do_nothing() { return CUDA_SUCCESS; }

Launch launch_of(const cudaLaunchConfig_t& config, const void* function, const void* argument) {
  const auto substitute = gpu().substitutes.find(function);
  Launch launch{substitute == gpu().substitutes.end() ? function : substitute->second,
                argument,
                static_cast<int>(config.gridDim.x),
                static_cast<int>(config.blockDim.x),
                static_cast<int>(config.dynamicSmemBytes),
                1};
  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == cudaLaunchAttributeClusterDimension)
      launch.cluster_size = static_cast<int>(attribute.val.clusterDim.x);
  }
  require(launch.blocks > 0 && launch.blocks % launch.cluster_size == 0 && launch.threads % kLanes == 0 &&
              launch.threads <= 1024 && launch.shared_bytes <= kMaxSharedBytes,
          "a grid, a block or shared memory of a size that is invalid");
  return launch;
}

}  // namespace
}  // namespace emulator

using emulator::gpu;

void emulator_seed(uint64_t seed) { gpu().seed = seed << 32; }

void emulator_substitute(int variant, const void* kernel) {
  const void* own = raggedmm::gpu::Launcher({0}).kernel(variant).function;
  gpu().substitutes[own] = kernel == nullptr ? own : kernel;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
// NOLINTNEXTLINE(misc-const-correctness): the signature is CUDA's
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  const std::scoped_lock lock(gpu().mutex);
  try {
    emulator::run(emulator::launch_of(*config, function, arguments[0]), gpu().seed++);
  } catch (const emulator::Fault& fault) {
    emulator::last_fault = fault.what();
    return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t /*error*/) { return emulator::last_fault.c_str(); }

// No context is ever current, so the functions on contexts have nothing to do.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*found*/) {
  *function = std::string_view(name) == "cuTensorMapEncodeTiled"
                  ? reinterpret_cast<void*>(&emulator::encode_tiled)
                  : reinterpret_cast<void*>(&emulator::do_nothing);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.name = "an emulated GPU"};
  properties->major = emulator::major_version();
  return cudaSetDevice(device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? emulator::kSms : emulator::major_version();
  return cudaSetDevice(device);
}

cudaError_t cudaGetSymbolAddress(void** address, const void* symbol) {
  *address = const_cast<void*>(symbol);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  std::memset(to, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }
cudaError_t cudaFuncSetAttribute(const void* /*function*/, cudaFuncAttribute /*attribute*/, int /*value*/) {
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
