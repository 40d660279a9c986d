#include "plan/expansion.hpp"

#include "core/failure.hpp"
#include "plan/variant_choice.hpp"

namespace raggedmm::plan {

bool must_expand_left(const Request& request) {
  return request.on_gpu && has_byte_scales(request.problem.left_format) && !is_block_scaled(request);
}

Extents extents_of_left(const Problem& problem) {
  return {problem.shape.split == Split::kSlabs ? problem.shape.groups : 1, problem.shape.rows,
          problem.shape.depth};
}

DequantizeStep expand_left(Request& request, const Matrix& expanded) {
  Problem& problem = request.problem;
  DequantizeStep step{extents_of_left(problem), {problem.left, request.scales.left}, expanded};
  RAGGEDMM_REQUIRE(int64_t{step.extents.groups} * step.extents.rows <= kMaxExtent,
                   "a quantized mat_a has %d slabs of %d rows, expected under 2^31 rows in all",
                   step.extents.groups, step.extents.rows);
  step.source.scales.global = {};
  step.used_rows = request.used_rows;
  problem.left = expanded;
  problem.left_format = Format::kNone;
  return step;
}

}  // namespace raggedmm::plan
