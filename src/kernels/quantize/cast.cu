// From values to transposed codes, and the blocks of rows that those are padded to.
#include "core/device_errors.hpp"
#include "core/schedule.hpp"
#include "kernels/quantize/square.cuh"

namespace raggedmm::quantized {
namespace {

// Every warp walks through all groups, a lane for each, and they share out each group's blocks.
__global__ void __launch_bounds__(kThreads)
    block_rows_of_groups(const __grid_constant__ isa::KernelParameter<BlockRowsStep> step) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  constexpr int kLastLane = isa::kWarpSize - 1;
  const int32_t groups = step.groups.shape.groups;
  const SpanRule rule{step.groups.shape.rows, step.groups.sizes.cumulative};
  const auto extend = [&](int32_t end, int32_t next) { return rule.extend(end, next); };
  const auto value_of = [&](int32_t group) { return group < groups ? step.groups.sizes[group] : 0; };
  const int warp = isa::thread_index() / isa::kWarpSize;
  int32_t rows_before = 0;
  int32_t blocks_before = 0;
  int64_t next = value_of(isa::lane_index());
  for (int32_t group = isa::lane_index(); group - isa::lane_index() < groups; group += isa::kWarpSize) {
    const int64_t value = next;
    next = value_of(group + isa::kWarpSize);
    const int32_t end = extend(rows_before, device::inclusive_scan(rule.clamp(value), extend));
    const int32_t below = isa::shuffle_up(end, 1);
    const int32_t begin = isa::lane_index() == 0 ? rows_before : below;
    const int32_t own = ceil_div(end - begin, kFp8Block);
    const int32_t through = blocks_before + device::inclusive_sum(own);
    if (warp == 0 && group < groups) {
      step.padded_ends[group] = through * kFp8Block;
      if (!rule.honours(value, begin, end))
        isa::atomic_or(step.error_word, rule.cumulative ? kBadOffsets : kBadCounts);
    }
    for (int32_t i = warp; i < own; i += kWarps) {
      const int32_t first = begin + i * kFp8Block;
      step.blocks.table[through - own + i] = {first, std::min(end - first, int{kFp8Block})};
    }
    rows_before = isa::shuffle(end, kLastLane);
    blocks_before = isa::shuffle(through, kLastLane);
  }
  for (int32_t i = blocks_before + isa::thread_index(); i < step.blocks.count; i += kThreads)
    step.blocks.table[i] = {};
}

// `offset` is that of the row. Values past the last column are zero.
RAGGEDMM_DEVICE Octet load_any(const Matrix& values, DType dtype, int64_t offset, int32_t column,
                               int32_t columns) {
  if (dtype == DType::kBFloat16) return Octet::load(values, offset, column, columns);
  if (dtype == DType::kFloat32) {
    using Four = device::Packed<DType::kFloat32, 4>;
    const Four halves[] = {Four::load(values, offset, column, columns),
                           Four::load(values, offset, column + 4, columns)};
    return Octet::of([&](int i) { return halves[i / 4][i % 4]; });
  }
  const uint8_t* codes = static_cast<const uint8_t*>(values.data) + offset;
  return Octet::of([&](int i) {
    return column + i < columns ? from_e4m3(codes[(column + i) * values.column_stride]) : 0;
  });
}

RAGGEDMM_DEVICE void fill(const CastStep& step, const Corner& corner, const RowBlock& block,
                          const Square& square) {
  const Matrix values = step.values.of(corner.group);
  const int32_t column = corner.first_column + Square::own_column();
  const int64_t first_row = block.first_row + Square::own_row(0);
  const auto source_of = [&](int pass) {
    const int64_t row = first_row + pass * int64_t{Square::kRowStep};
    const bool is_listed = step.source_rows != nullptr && Square::own_row(pass) < block.rows;
    return is_listed ? step.source_rows[row] : static_cast<int32_t>(row);
  };
  const int64_t start = values.offset(corner.group, 0, 0);
  if (step.dtype == DType::kBFloat16 && values.has_aligned_rows(DType::kBFloat16) &&
      (start | corner.columns) % kOctet == 0) {
    square.fetch(static_cast<const uint16_t*>(values.data) + start + column, values.row_stride,
                 column < corner.columns ? block.rows : 0, source_of);
    isa::wait_for_thread_copies();
    return;
  }
#pragma unroll 1
  for (int pass = 0; pass < Square::kPasses; ++pass) {
    const int64_t offset = start + source_of(pass) * values.row_stride;
    square.own(pass) = Square::own_row(pass) < block.rows
                           ? load_any(values, step.dtype, offset, column, corner.columns)
                           : Octet{};
  }
}

RAGGEDMM_DEVICE void move_scale(const CastStep& step, const Corner& corner) {
  const int32_t across = corner.first_column / kFp8Block;
  const Matrix from = step.source_scales.of(corner.group);
  const Matrix& to = step.transposed.scales.blocks;
  static_cast<float*>(to.data)[to.offset(corner.group, across, corner.block)] =
      static_cast<const float*>(from.data)[from.offset(corner.group, corner.block, across)];
}

// Gathered rows are each read several times. Squares then go down first, so that L2 still has them.
RAGGEDMM_DEVICE Corner corner_of(const CastStep& step, uint32_t index) {
  const auto across = ceil_div<uint32_t>(step.extents.columns, kFp8Block);
  const auto down = static_cast<uint32_t>(step.row_blocks());
  const auto corner = [&](uint32_t group, uint32_t block, uint32_t column) {
    return Corner{static_cast<int32_t>(group), static_cast<int32_t>(block),
                  static_cast<int32_t>(column * kFp8Block), step.extents.columns};
  };
  if (step.source_rows != nullptr) return corner(0, index % down, index / down);
  return corner(index / across / down, index / across % down, index % across);
}

RAGGEDMM_DEVICE void write_blocks(const CastStep& step, const Corner& corner, const RowBlock& block,
                                  const Square& square, WarpMaxima& maxima) {
  const bool keeps_codes = step.dtype == DType::kE4M3;
  const auto group = static_cast<uint32_t>(corner.group);
  Lines columns = Lines::of(step.transposed, group, corner.first_column, corner.block, corner.columns_left(),
                            step.codes_in_line(block), block.rows);
  if (keeps_codes) columns.scales = nullptr;
  square.quantize<Along::kColumns>(columns, step.rounding, maxima, keeps_codes);
  if (step.straight.codes.data != nullptr) {
    const QuantizedMatrix to{step.straight.codes, {.format = Format::kFp8Block128x128}};
    square.quantize<Along::kRows>(Lines::of(to, group, block.first_row, corner.first_column / kFp8Block,
                                            block.rows, corner.columns_left()),
                                  step.rounding, maxima, keeps_codes);
  }
}

// Writes `count` lines of `to` from `first` on, each with `length` codes from square `index` on.
template <Along kAlong>
RAGGEDMM_DEVICE void write_mx(const QuantizedMatrix& to, const Square& square, int32_t group, int32_t first,
                              int32_t index, int32_t count, int32_t length) {
  if (!to.has_data()) return;
  Matrix scales = to.scales.blocks;
  scales.data =
      static_cast<uint8_t*>(scales.data) + to.scales.offset(scales, group, first, index * kFp8Block);
  square.quantize_to_mx<kAlong>(Lines::of({to.codes}, group, first, index, count, length), scales);
}

template <bool kIsMx>
__global__ void __launch_bounds__(kThreads, isa::kArchitecture < 89 || kIsMx ? 3 : 4)
    cast(const __grid_constant__ isa::KernelParameter<CastStep> step) {
  static_assert(sizeof(CastShared<1>) == cast_shared_bytes(1));
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  auto& shared = isa::shared_storage<CastShared<1>>();
  const Square square(shared.squares[0]);
  for (int32_t index = isa::block_index(); index < step.squares(); index += isa::block_count()) {
    const Corner corner = corner_of(step, index);
    const RowBlock block = step.block(corner.block);
    if (block.rows == 0 && step.leaves_blanks) continue;
    fill(step, corner, block, square);
    if (step.dtype == DType::kE4M3 && isa::thread_index() == 0) move_scale(step, corner);
    isa::sync_block();
    if constexpr (kIsMx) {
      write_mx<Along::kColumns>(step.transposed, square, corner.group, corner.first_column, corner.block,
                                corner.columns_left(), step.codes_in_line(block));
      write_mx<Along::kRows>(step.straight, square, corner.group, block.first_row,
                             corner.first_column / kFp8Block, block.rows, corner.columns_left());
    } else {
      write_blocks(step, corner, block, square, shared.maxima);
    }
    isa::sync_block();
  }
}

}  // namespace

const void* block_rows_kernel() { return reinterpret_cast<const void*>(&block_rows_of_groups); }
const void* cast_kernel(bool is_mx) {
  return reinterpret_cast<const void*>(is_mx ? &cast<true> : &cast<false>);
}

}  // namespace raggedmm::quantized
