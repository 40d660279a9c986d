// Which line of the table of variants computes a request. docs/performance.md has the measurements behind the
// rules.
#pragma once

#include <cstdint>

#include "core/request.hpp"
#include "kernels/gemm/abilities.hpp"

namespace raggedmm::plan {

Needs needs_of(const Request& request, pipeline::Major left, pipeline::Major right);

// Whether some variant serves them, on as few SMs as the request allows.
bool has_variant(const Request& request, const Needs& needs);
// The same for a request as it stands, with any low-rank term or scale.
bool has_variant(const Request& request);

// An index in kVariants: that of tuning.variant, or else of the fastest.
int choose_variant(const Request& request, const Needs& needs);

// Null if none serves.
const Abilities* fastest_abilities(const Request& request, const Needs& needs);

// Whether a streaming kernel would be the faster. It serves larger groups too, but slowly.
bool wants_streaming(const Request& request, const Needs& needs);

int32_t likely_rows(const Shape& shape);
bool has_mean_rows_over(const Shape& shape, int64_t rows);
// So few rows in a group that the time goes into streaming weights which only one tile reads.
bool streams_weights(const Shape& shape);
// Whether Blackwell's MMAs can take its codes and scales as they are.
bool is_block_scaled(const Request& request);
bool are_scales_readable(const Request& request);
int32_t columns_in_block(const Problem& problem);

}  // namespace raggedmm::plan
