// Low-rank adapters. One takes a product's rows down to r columns, and those then join the product as r more
// steps of its reduction. Backward, its two factors change places. The scale goes into the narrow rows.
#pragma once

#include "layer/pass.hpp"

namespace raggedmm::layer {

// scale * rows * a^T, by b^T. The narrow rows are kept beside the pre-activations, if those are.
LowRank forward_term(Pass& pass, const Projection& projection, const Matrix& rows);

// scale * grad * b, by a.
LowRank backward_term(Pass& pass, const Projection& projection, const Matrix& grad);

// The narrow rows that the forward pass kept, each times its weight unless those are null.
Matrix kept_rows(const Pass& pass, const Projection& projection, const float* row_weights);

}  // namespace raggedmm::layer
