#include <algorithm>
#include <array>

#include "backends/cpu/elements.hpp"
#include "backends/cpu/interruption.hpp"
#include "backends/cpu/steps.hpp"
#include "core/launch_observer.hpp"
#include "core/schedule.hpp"

// The loader picks the widest clone that the processor runs. All of them give the same bits.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define RAGGEDMM_CLONED __attribute__((target_clones("avx2", "default")))
#else
#define RAGGEDMM_CLONED
#endif

namespace raggedmm::cpu {
namespace {

constexpr int kSide = 64;
constexpr TileShape kTileShape{.max_rows = kSide, .row_step = 1, .columns = kSide, .band = 8};
// Below this many multiplications, waking the threads costs more than they save.
constexpr double kMinThreadedWork = 1 << 18;

using Row = std::array<float, kSide>;
using Block = std::array<Row, kSide>;

struct Window {
  int32_t group, first_row, rows, first_column, columns;
};

// Fills the corner of `block` with a window of `matrix`, as FP32.
void pack(const Matrix& matrix, DType dtype, const Window& window, Block& block) {
  for (int row = 0; row < window.rows; ++row) {
    for (int column = 0; column < window.columns; ++column) {
      const int64_t offset =
          matrix.offset(window.group, window.first_row + row, window.first_column + column);
      block[row][column] = load(matrix.data, dtype, offset);
    }
  }
}

// The same for a quantized operand, whose `right` is stored transposed.
void pack(const QuantizedMatrix& matrix, bool is_transposed, const Window& window, Block& block) {
  for (int row = 0; row < window.rows; ++row) {
    for (int column = 0; column < window.columns; ++column) {
      const int32_t first = window.first_row + row;
      const int32_t second = window.first_column + column;
      block[row][column] =
          dequantized(matrix, window.group, is_transposed ? second : first, is_transposed ? first : second);
    }
  }
}

void round(Block& block, DType dtype) {
  for (Row& row : block) {
    for (float& value : row) value = rounded(value, dtype);
  }
}

// Every element is summed in order of k, so its bits do not depend on the tile that it falls in.
RAGGEDMM_CLONED void multiply_add(const Block& left, const Block& right, int rows, int depth, Block& sums) {
  for (int row = 0; row < rows; ++row) {
    Row sum = sums[row];
    for (int k = 0; k < depth; ++k) {
#pragma omp simd
      for (int column = 0; column < kSide; ++column) sum[column] += left[row][k] * right[k][column];
    }
    sums[row] = sum;
  }
}

// The bias and then the old output are added in FP32, and the total is rounded once.
void write(const Problem& problem, const Tile& tile, int columns, const Block& sums) {
  const Matrix out = problem.out.of(tile.group);
  const bool has_bias = problem.bias.data != nullptr && tile.is_blank == 0;
  for (int row = 0; row < tile.rows; ++row) {
    for (int i = 0; i < columns; ++i) {
      const int64_t column = tile.first_column + i;
      const int64_t offset = out.offset(tile.group, tile.first_row + row, column);
      float value = problem.scale * sums[row][i];
      if (has_bias)
        value += load(problem.bias.data, problem.bias_dtype, problem.bias.offset(tile.group, 0, column));
      if (problem.accumulate) value += load(out.data, problem.out_dtype, offset);
      store(out.data, problem.out_dtype, offset, value);
    }
  }
}

void add_product(const Request& request, const Tile& tile, Interruption& interruption, Block& sums) {
  const Problem& problem = request.problem;
  const OperandScales& scales = request.scales;
  const int columns = std::min(kSide, tile.columns - tile.first_column);
  Block left{};
  Block right{};
  for (int32_t done = 0; done < tile.depth && !interruption.is_requested(); done += kSide) {
    const int32_t k = tile.first_k + done;
    const int depth = std::min(kSide, tile.depth - done);
    const Window of_left{tile.group, tile.first_row, tile.rows, k, depth};
    const Window of_right{tile.group, k, depth, tile.first_column, columns};
    if (problem.left_format == Format::kNone) {
      pack(problem.left.of(tile.group), problem.input_dtype, of_left, left);
    } else {
      pack({problem.left, scales.left}, false, of_left, left);
    }
    if (problem.right_format == Format::kNone) {
      pack(problem.right.of(tile.group), problem.input_dtype, of_right, right);
    } else if (problem.blocks_lie_across) {
      pack({problem.right, scales.right}, false, of_right, right);
    } else {
      pack({problem.right.of(tile.group).transposed(), scales.right}, true, of_right, right);
    }
    // As on a GPU, these scales go into 16-bit weights: INT4's, and FP32 ones that change along the sum.
    if (is_integer(problem.right_format) ||
        (problem.blocks_lie_across && has_fp32_scales(problem.right_format)))
      round(right, problem.input_dtype);
    multiply_add(left, right, tile.rows, depth, sums);
  }
}

void compute_tile(const Request& request, Tile tile, Interruption& interruption) {
  Block sums{};
  add_product(request, tile, interruption, sums);
  if (request.low_rank.rank > 0 && tile.is_blank == 0) {
    tile.depth = request.low_rank.rank;
    add_product(request.low_rank_part(), tile, interruption, sums);
  }
  if (!interruption.is_requested())
    write(request.problem, tile, std::min(kSide, tile.columns - tile.first_column), sums);
}

template <bool kRaggedDepth>
void compute_all_tiles(const Request& request) {
  const Problem& problem = request.problem;
  const Schedule<kRaggedDepth> schedule(problem, kTileShape);
  [[maybe_unused]] const double work = problem.multiplications();
  Interruption interruption;
  // Every thread walks the segments, and takes tiles of each until none is left.
#pragma omp parallel if (work >= kMinThreadedWork)
  {
    interruption.begin_share();
    for_each_segment(schedule, [&](const Extent& segment) {
      const int32_t tiles = schedule.tile_count(segment);
#pragma omp for schedule(dynamic) nowait
      for (int32_t index = 0; index < tiles; ++index) {
        if (!interruption.is_requested()) compute_tile(request, schedule.tile(segment, index), interruption);
      }
    });
    interruption.end_share();
  }
  interruption.throw_if_requested();
}

}  // namespace

void compute(const ProductStep& step) {
  const Problem& problem = step.request.problem;
  if (!problem.shape.has_output()) return;
  require_countable_tiles(problem, kTileShape);
  report_launch("cpu", 0);
  if (problem.shape.split == Split::kDepth) {
    compute_all_tiles<true>(step.request);
  } else {
    compute_all_tiles<false>(step.request);
  }
}

}  // namespace raggedmm::cpu
