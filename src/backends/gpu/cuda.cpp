#include "backends/gpu/cuda.hpp"

#include <cudaTypedefs.h>

#include <array>

#include "core/failure.hpp"

namespace raggedmm::gpu {
namespace {

template <class Function>
Function driver_function(const char* name) {
  constexpr unsigned kDriverVersion = 12000;
  void* function = nullptr;
  const cudaError_t result =
      cudaGetDriverEntryPointByVersion(name, &function, kDriverVersion, cudaEnableDefault);
  if (result != cudaSuccess || function == nullptr) {
    fail(RAGGEDMM_UNSUPPORTED_DEVICE, "the CUDA driver does not offer %s (%s), expected a driver for CUDA %d",
         name, cudaGetErrorString(result), CUDART_VERSION / 1000);
  }
  return reinterpret_cast<Function>(function);
}

struct Driver {
  PFN_cuCtxGetCurrent_v4000 get_context = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  PFN_cuCtxSetCurrent_v4000 set_context = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
  PFN_cuCtxGetDevice_v2000 get_device = driver_function<PFN_cuCtxGetDevice_v2000>("cuCtxGetDevice");
  PFN_cuCtxGetId_v12000 get_context_id = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
  PFN_cuTensorMapEncodeTiled_v12000 encode_tiled =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

CUtensorMapDataType data_type_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case DType::kFloat16:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case DType::kFloat32:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    case DType::kInt32:
      return CU_TENSOR_MAP_DATA_TYPE_INT32;
    case DType::kUInt8:
    case DType::kE4M3:
    case DType::kE8M0:
      return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case DType::kInt64:
      break;
  }
  return CU_TENSOR_MAP_DATA_TYPE_INT64;
}

CUtensorMapSwizzle swizzle_of(int32_t bytes) {
  if (bytes == 0) return CU_TENSOR_MAP_SWIZZLE_NONE;
  if (bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  return bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

CUtensorMapL2promotion promotion_of(int32_t bytes) {
  if (bytes == 0) return CU_TENSOR_MAP_L2_PROMOTION_NONE;
  if (bytes == 64) return CU_TENSOR_MAP_L2_PROMOTION_L2_64B;
  return bytes == 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
}

}  // namespace

void check_cuda(cudaError_t result, const char* what) {
  if (result != cudaSuccess) fail(RAGGEDMM_RUNTIME_ERROR, "%s failed: %s", what, cudaGetErrorString(result));
}

// It works on contexts because cudaSetDevice, to go back, would start one on a device that had none.
DeviceGuard::DeviceGuard(int device) {
  CUdevice current = 0;
  driver().get_context(&previous_);
  // A context that was reset is still current, but has no id until cudaSetDevice starts it again.
  if (previous_ != nullptr && driver().get_device(&current) == CUDA_SUCCESS && current == device &&
      driver().get_context_id(nullptr, &drivers_id_) == CUDA_SUCCESS) {
    return;
  }
  const cudaError_t result = cudaSetDevice(device);
  if (result != cudaSuccess) {
    fail(RAGGEDMM_UNSUPPORTED_DEVICE, "cuda:%d cannot be used: %s", device, cudaGetErrorString(result));
  }
  switched_ = true;
  driver().get_context_id(nullptr, &drivers_id_);
}

DeviceGuard::~DeviceGuard() {
  if (switched_) driver().set_context(previous_);
}

TensorMap encode_tensor_map(const TensorMapSpec& spec) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) && alignof(TensorMap) >= alignof(CUtensorMap));
  require_encodable(spec);
  constexpr std::array<cuuint32_t, TensorMapSpec::kMaxRank> kEveryElement = {1, 1, 1, 1, 1};
  TensorMap map{};
  const CUresult result = driver().encode_tiled(
      reinterpret_cast<CUtensorMap*>(&map), data_type_of(spec.dtype), spec.rank, const_cast<void*>(spec.base),
      spec.extents.data(), spec.strides.data(), spec.box.data(), kEveryElement.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(spec.swizzle_bytes), promotion_of(spec.l2_promotion_bytes),
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    fail(RAGGEDMM_RUNTIME_ERROR, "cuTensorMapEncodeTiled failed with error %d", result);
  clear_small_tensor_bit(spec, map);
  return map;
}

}  // namespace raggedmm::gpu
