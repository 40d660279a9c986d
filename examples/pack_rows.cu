// Packs many small matrices, each at its own address and with its own height, into one buffer. Each block
// makes one tensor map and points it at one matrix after another.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <bit>
#include <cstdint>
#include <cstdio>
#include <cuda/ptx>
#include <vector>

#include "raggedmm/tensor_map.cuh"

namespace {

namespace ptx = cuda::ptx;
namespace tma = raggedmm::tma;

constexpr int kColumns = 32;
constexpr int kMaxRows = 8;
constexpr int kTileValues = kMaxRows * kColumns;

struct Source {
  const float* data;
  uint32_t rows;
};

// One thread to a block. TMA fills the rows that a matrix lacks with zeros.
__global__ void pack_rows(const __grid_constant__ tma::ConstantMap pattern, tma::Slots<1> slots,
                          const Source* sources, unsigned count, float* packed) {
  __shared__ alignas(128) float tile[kTileValues];
  __shared__ uint64_t loaded;
  ptx::mbarrier_init(&loaded, 1);

  tma::MutableMap map(pattern, slots, 0);
  for (unsigned i = blockIdx.x, parity = 0; i < count; i += gridDim.x, parity ^= 1) {
    map.update(tma::Address{sources[i].data}, tma::Extent<1>{sources[i].rows});

    ptx::fence_proxy_async();
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &loaded, sizeof tile);
    const int32_t corner[] = {0, 0};
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, map.get(), corner, &loaded);
    while (!ptx::mbarrier_try_wait_parity(&loaded, parity)) {
    }
    for (int j = 0; j < kTileValues; ++j) packed[size_t{i} * kTileValues + j] = tile[j];
  }
}

template <class T>
T* to_device(const std::vector<T>& values) {
  T* copy = nullptr;
  cudaMalloc(&copy, values.size() * sizeof(T));
  cudaMemcpy(copy, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
  return copy;
}

// The pattern fixes the dtype, the rank and the box. Its address and height are only placeholders.
tma::ConstantMap make_pattern(void* any_address) {
  void* encode = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault);
  const cuuint64_t extents[] = {kColumns, 1};
  const cuuint64_t strides[] = {kColumns * sizeof(float)};
  const cuuint32_t box[] = {kColumns, kMaxRows};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map{};
  reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, any_address, extents, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return std::bit_cast<tma::ConstantMap>(map);
}

}  // namespace

int main() {
  constexpr unsigned kCount = 100;
  constexpr unsigned kBlocks = 7;
  if (cudaSetDevice(0) != cudaSuccess) return std::puts("this example needs a Hopper GPU"), 1;
  std::vector<Source> sources;
  std::vector<float> expected;
  for (unsigned i = 0; i < kCount; ++i) {
    std::vector<float> values(size_t{1 + i % kMaxRows} * kColumns, static_cast<float>(i + 1));
    sources.push_back({to_device(values), 1 + i % kMaxRows});
    values.resize(kTileValues);
    expected.insert(expected.end(), values.begin(), values.end());
  }
  std::vector<float> packed(expected.size(), -1);
  float* on_device = to_device(packed);
  const tma::Slots<1> slots{to_device(std::vector<char>(tma::Slots<1>::bytes_for(kBlocks)))};

  pack_rows<<<kBlocks, 1>>>(make_pattern(on_device), slots, to_device(sources), kCount, on_device);

  const cudaError_t status =
      cudaMemcpy(packed.data(), on_device, packed.size() * sizeof(float), cudaMemcpyDeviceToHost);
  std::printf("%s; the result is %s\n", cudaGetErrorString(status), packed == expected ? "right" : "wrong");
  return packed == expected ? 0 : 1;
}
