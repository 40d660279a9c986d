// Low-rank adapters. One takes a product's rows down to r columns, and those then join the product as r more
// steps of its reduction. Backward, its two factors change places. The scale goes into the narrow rows.
#pragma once

#include "layer/pass.hpp"

namespace raggedmm::layer {

// Gives the product its term: scale * rows * a^T, by b^T. Those narrow rows are kept beside the
// pre-activations, if these are. The product must have its weights, and any rows to gather.
void add_forward_term(Pass& pass, const Projection& projection, const Matrix& rows, Request& product);

// scale * grad * b; and the term of those narrow rows by a.
Matrix backward_rows(Pass& pass, const Projection& projection, const Matrix& grad);
void add_backward_term(const Pass& pass, const Projection& projection, const Matrix& narrow,
                       Request& product);

// The narrow rows that the forward pass kept, each times its weight unless those are null.
Matrix kept_rows(const Pass& pass, const Projection& projection, const float* row_weights);

}  // namespace raggedmm::layer
