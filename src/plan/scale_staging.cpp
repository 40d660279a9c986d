#include "plan/scale_staging.hpp"

#include <algorithm>
#include <bit>

namespace raggedmm::plan {
namespace {

using pipeline::ScaleStaging;

constexpr int32_t kWord = 4;
constexpr int32_t kQuad = 4 * kWord;

// Its lowest set bit is what every row's address is a multiple of.
uint64_t address_bits(const Matrix& matrix, int32_t groups, int32_t size) {
  uint64_t bits = 0;
  for (int32_t group = 0; group < (matrix.list == nullptr ? 1 : groups); ++group) {
    const Matrix own = matrix.of(group);
    bits |= reinterpret_cast<uintptr_t>(own.data) |
            static_cast<uint64_t>((own.group_stride | own.row_stride) * size);
  }
  return bits;
}

ScaleStaging::Part part_of(const Request& request, Matrix Scales::* field, int32_t size,
                           int32_t stage_depth) {
  const Shape& shape = request.problem.shape;
  const int bits = request.scales.right.column_bits();
  const int32_t step = (stage_depth >> bits) * size;
  const uint64_t starts = address_bits(request.scales.right.*field, shape.groups, size) |
                          address_bits(request.scales.up.*field, shape.groups, size) |
                          static_cast<uint64_t>(step);
  const int32_t alignment = 1 << std::countr_zero(starts | kQuad);
  const int32_t most_skew = kWord - std::min(std::max(alignment, size), kWord);
  const int32_t room = round_up(std::max(step, size) + most_skew, kWord);
  return {.room = room,
          .step = step,
          .in_row = std::max(shape.depth >> bits, 1) * size,
          .size = size,
          .piece = most_skew > 0 ? 0 : std::clamp(alignment, kWord, room)};
}

}  // namespace

ScaleStaging scale_staging_of(const Request& request, int32_t stage_depth) {
  const Scales& scales = request.scales.right;
  ScaleStaging staging{.scales = part_of(request, &Scales::blocks, scales.scale_bytes(), stage_depth),
                       .block_bits = scales.column_bits()};
  if (scales.has_zero_points()) staging.zero_points = part_of(request, &Scales::zero_points, 1, stage_depth);
  // Their places in the stage must be aligned too.
  for (ScaleStaging::Part* part : {&staging.scales, &staging.zero_points}) {
    while (part->piece > 0 && (staging.column_bytes() | staging.scales.room) % part->piece != 0)
      part->piece /= 2;
  }
  constexpr int32_t kRowScaleBytes = 512;
  const bool has_fp8_rows = has_fp32_scales(request.problem.left_format);
  staging.bytes = round_up(staging.columns_bytes() + (has_fp8_rows ? kRowScaleBytes : 0), 1024);
  return staging;
}

}  // namespace raggedmm::plan
