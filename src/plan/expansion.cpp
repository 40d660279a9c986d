#include "plan/expansion.hpp"

#include "core/failure.hpp"
#include "plan/variant_choice.hpp"

namespace raggedmm::plan {

bool must_expand_left(const Request& request) {
  // A weight gradient takes the portable kernel instead, which expands both operands itself.
  return request.on_gpu && has_byte_scales(request.problem.left_format) && !is_block_scaled(request) &&
         request.problem.shape.split != Split::kDepth;
}

Extents extents_of_left(const Problem& problem) {
  const Shape& shape = problem.shape;
  const int32_t slabs = shape.split == Split::kSlabs ? shape.groups : 1;
  RAGGEDMM_REQUIRE(int64_t{slabs} * shape.rows <= kMaxExtent,
                   "a quantized mat_a has %d slabs of %d rows, expected under 2^31 rows in all", slabs,
                   shape.rows);
  return {slabs, shape.rows, shape.depth};
}

}  // namespace raggedmm::plan
