// raggedmm/tensor_map.cuh on the hardware: races, isolation, and the cost of an update. pytest runs this
// program.
#include "raggedmm/tensor_map.cuh"

#include <bit>
#include <cstdint>
#include <cstdio>
#include <cuda/ptx>
#include <exception>
#include <vector>

#include "backends/gpu/cuda.hpp"
#include "core/tensor_map.hpp"

namespace {

namespace ptx = cuda::ptx;
namespace tma = raggedmm::tma;
using raggedmm::gpu::check_cuda;

constexpr int kSide = 16;
constexpr int kBox = kSide * kSide;
constexpr int kCell = 2 * kBox;  // room for the wider pitch
constexpr int kInFlight = 8;

// Matrix i lies in cell i, with its own shape and pitch.
__host__ __device__ uint32_t rows_of(int i) { return 1 + i % kSide; }
__host__ __device__ uint32_t columns_of(int i) { return 4 * (1 + i % 3); }
__host__ __device__ uint32_t pitch_of(int i) { return kSide * (1 + i / 2 % 2); }

__device__ void point_at(tma::MutableMap& map, const int* cells, int i) {
  map.update(tma::Address{cells + static_cast<ptrdiff_t>(i) * kCell}, tma::Extent<0>{columns_of(i)},
             tma::Extent<1>{rows_of(i)}, tma::Stride<1>{pitch_of(i) * sizeof(int)});
}

// Copies matrices, and updates each map right after a copy through it, while that copy is still in flight.
__global__ void copy_matrices(const __grid_constant__ tma::ConstantMap pattern, tma::Slots<2> slots,
                              const int* from, int* to, int count) {
  __shared__ alignas(128) int boxes[kInFlight][kBox];
  __shared__ uint64_t loaded;
  ptx::mbarrier_init(&loaded, 1);
  ptx::fence_proxy_async();
  tma::MutableMap source(pattern, slots, 0);
  tma::MutableMap destination(pattern, slots, 1);
  const int32_t corner[] = {0, 0};
  const auto blocks = static_cast<int>(gridDim.x * gridDim.y);
  uint32_t parity = 0;
  for (auto first = static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x) * kInFlight; first < count;
       first += blocks * kInFlight) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &loaded,
                                   sizeof boxes);
    for (int i = 0; i < kInFlight; ++i) {
      point_at(source, from, first + i);
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, boxes[i], source.get(), corner,
                                &loaded);
    }
    while (!ptx::mbarrier_try_wait_parity(&loaded, parity)) {
    }
    parity ^= 1;
    for (int i = 0; i < kInFlight; ++i) {
      point_at(destination, to, first + i);
      ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, destination.get(), corner, boxes[i]);
    }
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
  }
}

__global__ void time_changes(const __grid_constant__ tma::ConstantMap pattern, tma::Slots<1> slots,
                             const int* cells, bool anew, int count) {
  tma::MutableMap map(pattern, slots, 0);
  for (int i = 0; i < count; ++i) {
    const tma::Address address{cells + static_cast<ptrdiff_t>(i % 8) * kCell};
    if (anew) {
      map = tma::MutableMap(pattern, slots, 0, address, tma::Extent<1>{rows_of(i)});
    } else {
      map.update(address, tma::Extent<1>{rows_of(i)});
    }
  }
}

template <class T>
T* allocate(size_t count) {
  T* memory = nullptr;
  check_cuda(cudaMalloc(&memory, count * sizeof(T)), "cudaMalloc");
  check_cuda(cudaMemset(memory, 0xFF, count * sizeof(T)), "cudaMemset");
  return memory;
}

tma::ConstantMap pattern_at(const int* address) {
  return std::bit_cast<tma::ConstantMap>(
      raggedmm::gpu::encode_tensor_map({.base = address,
                                        .extents = {kSide, kSide},
                                        .strides = {kSide * sizeof(int)},
                                        .box = {kSide, kSide},
                                        .rank = 2,
                                        .dtype = raggedmm::DType::kInt32}));
}

// Runs the same grid on two streams at once, with different data, and counts wrong elements.
int64_t wrong_elements(dim3 grid, int count) {
  const size_t size = static_cast<size_t>(count) * kCell;
  std::vector<int> values(2 * size);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<int>(i);
  int* from = allocate<int>(2 * size);
  int* to = allocate<int>(2 * size);
  const size_t slot_bytes = tma::Slots<2>::bytes_for(size_t{grid.x} * grid.y);
  char* slots = allocate<char>(2 * slot_bytes);
  check_cuda(cudaMemcpy(from, values.data(), 2 * size * sizeof(int), cudaMemcpyHostToDevice), "cudaMemcpy");
  for (size_t half = 0; half < 2; ++half) {
    cudaStream_t stream = nullptr;
    check_cuda(cudaStreamCreate(&stream), "cudaStreamCreate");
    copy_matrices<<<grid, 1, 0, stream>>>(pattern_at(from), {slots + half * slot_bytes}, from + half * size,
                                          to + half * size, count);
  }
  check_cuda(cudaGetLastError(), "a launch");
  check_cuda(cudaMemcpy(values.data(), to, 2 * size * sizeof(int), cudaMemcpyDeviceToHost),
             "the copy kernel");
  int64_t wrong = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const auto matrix = static_cast<int>(i % size / kCell);
    const bool is_inside =
        i % kCell / pitch_of(matrix) < rows_of(matrix) && i % kCell % pitch_of(matrix) < columns_of(matrix);
    if (values[i] != (is_inside ? static_cast<int>(i) : -1)) ++wrong;
  }
  cudaFree(from);
  cudaFree(to);
  cudaFree(slots);
  return wrong;
}

float microseconds_per_change(bool anew) {
  constexpr int kCount = 10000;
  const int* cells = allocate<int>(size_t{8} * kCell);
  const tma::Slots<1> slots{allocate<char>(tma::Slots<1>::bytes_for(1))};
  cudaEvent_t start = nullptr;
  cudaEvent_t end = nullptr;
  cudaEventCreate(&start);
  cudaEventCreate(&end);
  for (int round = 0; round < 2; ++round) {  // the first warms up
    cudaEventRecord(start);
    time_changes<<<1, 1>>>(pattern_at(cells), slots, cells, anew, kCount);
    cudaEventRecord(end);
  }
  check_cuda(cudaEventSynchronize(end), "the timing kernel");
  float milliseconds = 0;
  cudaEventElapsedTime(&milliseconds, start, end);
  return milliseconds * 1000 / kCount;
}

}  // namespace

int main() try {
  int64_t wrong = 0;
  for (const dim3 grid : {dim3(1), dim3(2), dim3(132), dim3(1000, 8)}) {
    const int64_t own = wrong_elements(grid, grid.x < 100 ? 4000 : 64000);
    std::printf("%u blocks: %lld wrong elements\n", grid.x * grid.y, static_cast<long long>(own));
    wrong += own;
  }
  std::printf("an update takes %.2f us, and a new map %.2f us\n", microseconds_per_change(false),
              microseconds_per_change(true));
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
