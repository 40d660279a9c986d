// How a product is put to a streaming kernel, whose columns come in twos.
#pragma once

#include "core/request.hpp"
#include "kernels/gemm/sm90/streaming/params.hpp"
#include "plan/choice.hpp"

namespace raggedmm::plan {

// The same product with an `up`: if it has none, that is its odd columns.
Problem in_features(const Problem& problem);

// Sets the strips, the cluster's size and the tile's shape.
void choose_streaming_tiles(const Request& request, Choice& choice);

// Whether a product can share the launch of another. If so, it gets tiles that suit that.
bool share_launch(const Choice& first, const Request& request, Choice& choice);

// All but its tensor maps.
streaming::Product streaming_product(const Request& request, const Choice& choice);

}  // namespace raggedmm::plan
