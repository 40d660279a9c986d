// Which line of the table of variants computes a request. docs/performance.md has the measurements behind the
// rules.
#pragma once

#include <cstdint>
#include <optional>

#include "core/request.hpp"
#include "pipeline/geometry.hpp"

namespace raggedmm::runtime {

// All but the cluster size and the height of FP8 tiles; none if an operand cannot be read.
std::optional<pipeline::Geometry> geometry_for(const Request& request);

// An index in kVariants: that of tuning.variant, which must suit the operands, or else of the fastest.
int choose_variant(const Request& request, const pipeline::Geometry& operands);

// Whether the variant of this name could compute the request.
bool is_served_by(const Request& request, const char* variant);

bool has_mean_rows_over(const Shape& shape, int64_t rows);
// So few rows in a group that the time goes into streaming weights which only one tile reads.
bool streams_weights(const Shape& shape);
// Whether an FP8 product's groups are large enough for tall tiles, which alone can quantize an activation.
bool has_tall_groups(const Request& request);
// Whether Blackwell's MMAs can take its codes and scales as they are.
bool is_block_scaled(const Request& request);
bool are_scales_readable(const Request& request);
int32_t columns_in_block(const Problem& problem);

}  // namespace raggedmm::runtime
