// What the host passes to a streaming kernel.
#pragma once

#include <cstdint>

#include "core/quantized.hpp"
#include "core/schedule.hpp"
#include "core/steps.hpp"
#include "core/tensor_map.hpp"
#include "kernels/gemm/sm90/streaming/geometry.hpp"

namespace raggedmm::streaming {

// The gate or the up; or else the even columns or the odd ones. Its matrices have a column for each feature.
struct Half {
  Scales scales;
  Matrix bias;
  Matrix pre;  // without data, unless a fused product keeps them
};

enum class Result : uint8_t {
  kSums,         // into `out`
  kActivations,  // likewise
  kCodes,        // the activations as fp8_1x128, into `out` and `out_scales`
};

struct Product {
  TensorMap weights[kHalves];  // (k, feature, group)
  Problem problem;             // its columns count features
  Half halves[kHalves];
  int32_t scale_row_step;  // from one feature's weights to the next, among the rows that the scales count
  int32_t scale_words;     // of each column in a stage, for 8-bit weights
  pipeline::ScaleStaging staging;
  Scales left_scales;
  const int32_t* left_rows;  // if not null, the row of `left` that each row of the product takes
  Result result;
  Rounding out_rounding;
  Activation activation;
  Matrix out_scales;
  TileShape tile_shape;   // a tile takes a whole number of passes, each of the cluster's strips
  int32_t strips;         // of a block
  int32_t first_cluster;  // takes tile zero
  CachePolicy policy;
  bool has_bias;
  bool starts_early;  // only `left` comes from the previous kernel, so the weights need not wait for it
};

// Every block takes its tiles of one product, and then of the other: a shared expert's, and the routed ones'.
struct Params {
  static constexpr int kMaxProducts = 2;

  Product products[kMaxProducts];
  int32_t product_count;
  int32_t cluster_size;  // blocks whose features share a scale of the result
  uint32_t* error_word;
};

}  // namespace raggedmm::streaming
