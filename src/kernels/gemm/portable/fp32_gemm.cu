#include "kernels/gemm/portable/fp32_gemm.hpp"

#include "kernels/gemm/portable/tiles.cuh"
#include "kernels/isa/math.cuh"
#include "kernels/isa/memory.cuh"

namespace raggedmm::portable {
namespace {

// Threads form a square, and each sums kPerThread by kPerThread elements, a square's side apart.
constexpr int kThreadsAcross = 16;
constexpr int kPerThread = kFp32Side / kThreadsAcross;
using Sums = float[kPerThread][kPerThread];
using Panel = float[kFp32Depth][kFp32Side + 1];  // padded against bank conflicts

struct Shared {
  Panel left, right;
};
static_assert(sizeof(Shared) == kFp32SharedBytes && kThreadsAcross * kThreadsAcross == kFp32Threads);

// Fills panel[k][i] from `start`, with zeros outside the group.
RAGGEDMM_DEVICE void load_panel(Panel& panel, const float* start, int64_t stride, int64_t k_stride, int count,
                                int depth) {
  const bool along_k = k_stride <= stride;
  for (int index = isa::thread_index(); index < kFp32Depth * kFp32Side; index += kFp32Threads) {
    const int k = along_k ? index % kFp32Depth : index / kFp32Side;
    const int i = along_k ? index / kFp32Depth : index % kFp32Side;
    panel[k][i] = i < count && k < depth ? start[i * stride + k * k_stride] : 0.0F;
  }
}

RAGGEDMM_DEVICE int row_of(int i) { return isa::thread_index() / kThreadsAcross + i * kThreadsAcross; }
RAGGEDMM_DEVICE int column_of(int j) { return isa::thread_index() % kThreadsAcross + j * kThreadsAcross; }

RAGGEDMM_DEVICE void multiply(const Problem& problem, const Tile& tile, Sums& sums) {
  auto& shared = isa::shared_storage<Shared>();
  const Matrix left = problem.left.of(tile.group);
  const Matrix right = problem.right.of(tile.group);
  for (int32_t done = 0; done < tile.depth; done += kFp32Depth) {
    const int32_t first_k = tile.first_k + done;
    load_panel(shared.left,
               static_cast<const float*>(left.data) + left.offset(tile.group, tile.first_row, first_k),
               left.row_stride, left.column_stride, tile.rows, tile.depth - done);
    load_panel(shared.right,
               static_cast<const float*>(right.data) + right.offset(tile.group, first_k, tile.first_column),
               right.column_stride, right.row_stride, tile.columns - tile.first_column, tile.depth - done);
    isa::sync_block();
#pragma unroll 4
    for (int k = 0; k < kFp32Depth; ++k) {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
#pragma unroll
        for (int j = 0; j < kPerThread; ++j) {
          sums[i][j] =
              isa::multiply_add(shared.left[k][row_of(i)], shared.right[k][column_of(j)], sums[i][j]);
        }
      }
    }
    isa::sync_block();
  }
}

RAGGEDMM_DEVICE void write(const Problem& problem, const Tile& tile, const Sums& sums) {
  const Matrix own = problem.out.of(tile.group);
  const auto* bias = tile.is_blank != 0 ? nullptr : static_cast<const float*>(problem.bias.data);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
#pragma unroll
    for (int j = 0; j < kPerThread; ++j) {
      const int32_t column = tile.first_column + column_of(j);
      if (row_of(i) >= tile.rows || column >= tile.columns) continue;
      float& out = static_cast<float*>(own.data)[own.offset(tile.group, tile.first_row + row_of(i), column)];
      float value = sums[i][j];
      if (bias != nullptr) value += bias[problem.bias.offset(tile.group, 0, column)];
      out = problem.accumulate ? value + out : value;
    }
  }
}

__global__ void __launch_bounds__(kFp32Threads, kBlocksPerSm)
    fp32_gemm(const __grid_constant__ isa::KernelParameter<Params> params) {
  isa::wait_for_previous_kernel();
  const auto compute = [&](const Tile& tile) {
    Sums sums = {};
    multiply(params.problem, tile, sums);
    write(params.problem, tile, sums);
  };
  params.problem.shape.split == Split::kDepth ? for_each_tile<true>(params, compute)
                                              : for_each_tile<false>(params, compute);
}

}  // namespace

const void* fp32_gemm_kernel() { return reinterpret_cast<const void*>(&fp32_gemm); }

}  // namespace raggedmm::portable
