#include "plan/streaming.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/gemm/variants.hpp"
#include "plan/variant_choice.hpp"

namespace raggedmm::plan {
namespace {

using namespace streaming;

Matrix every_other_column(const Matrix& matrix, DType dtype, int first) {
  Matrix half = matrix.moved(dtype, 0, first);
  half.column_stride *= 2;
  return half;
}

// As if each row drew its group at random.
double likely_groups(const Shape& shape) {
  if (shape.split != Split::kRows) return shape.groups;
  return -std::expm1(-1.0 * likely_rows(shape) / shape.groups) * shape.groups;
}

}  // namespace

Problem in_features(const Problem& problem) {
  if (problem.has_up) return problem;
  const DType of_weights = problem.right_format == Format::kNone ? problem.input_dtype : DType::kUInt8;
  Problem halved = problem;
  halved.has_up = true;
  halved.shape.columns /= 2;
  halved.right = every_other_column(problem.right, of_weights, 0);
  halved.up = every_other_column(problem.right, of_weights, 1);
  halved.bias = every_other_column(problem.bias, problem.bias_dtype, 0);
  halved.up_bias = every_other_column(problem.bias, problem.bias_dtype, 1);
  return halved;
}

// Blocks take one strip where two would leave SMs idle. A tile takes several passes where each is short,
// while that leaves enough tiles to deal out evenly.
void choose_streaming_tiles(const Request& request, Choice& choice) {
  // Clusters of four would not find room on every SM.
  const double min_wide_passes = request.out_format == Format::kNone ? 132 : 112;
  constexpr double kMinTiles = 3200;
  constexpr int32_t kStagesWorthATile = 8;
  const Shape shape = in_features(request.problem).shape;
  const auto passes_of = [&](int32_t features) {
    return likely_groups(shape) * ceil_div(shape.columns, features);
  };
  const bool is_narrow = passes_of(kStrips * kStripFeatures) < min_wide_passes &&
                         !has_mean_rows_over(shape, max_rows(1)) && request.tuning.max_sms == 0;
  choice.strips = is_narrow ? 1 : kStrips;
  const int32_t in_block = choice.strips * kStripFeatures;
  choice.cluster_size = request.out_format == Format::kNone ? 1 : kFp8Block / in_block;

  const int32_t stages = ceil_div(shape.depth, kVariants.at(choice.variant).streaming.stage_depth());
  const auto passes = static_cast<int32_t>(
      std::clamp<double>(passes_of(in_block) / kMinTiles, 1, ceil_div(kStagesWorthATile, stages)));
  constexpr int32_t kBand = 8;
  choice.tile_shape = {max_rows(choice.strips), kRowStep, passes * choice.cluster_size * in_block,
                       request.tuning.band > 0 ? request.tuning.band : kBand};
}

bool share_launch(const Choice& first, const Request& request, Choice& choice) {
  if (first.strips == 0 || choice.variant != first.variant || first.header_bytes + choice.header_bytes > 0 ||
      (choice.cluster_size > 1) != (first.cluster_size > 1)) {
    return false;
  }
  if (first.cluster_size > 1) {
    choice.strips = first.strips;
    choice.cluster_size = first.cluster_size;
    choice.tile_shape.max_rows = max_rows(first.strips);
  }
  return request.tuning.max_sms == 0;
}

Product streaming_product(const Request& request, const Choice& choice) {
  const Problem& whole = request.problem;
  const ActivationStep& step = request.step;
  Product product{.problem = in_features(whole),
                  .scale_row_step = whole.has_up ? 1 : 2,
                  .scale_words = choice.are_scales_skewed ? 2 : 1,
                  .staging = choice.staging,
                  .left_scales = request.scales.left,
                  .left_rows = request.left_rows,
                  .out_rounding = request.out_rounding,
                  .activation = step.activation,
                  .out_scales = request.out_scales,
                  .tile_shape = choice.tile_shape,
                  .strips = choice.strips,
                  .policy = choice.right.policy,
                  .has_bias = whole.bias.data != nullptr || whole.up_bias.data != nullptr,
                  .starts_early = request.starts_early};
  Problem& problem = product.problem;
  auto& [first, second] = product.halves;
  first = {request.scales.right, problem.bias, step.pre.gate};
  second = {whole.has_up ? request.scales.up : request.scales.right, problem.up_bias, step.pre.up};
  if (!whole.has_up) ++second.scales.first_row;

  // An adapter's product is fused only for the gather, and has no activations.
  if (request.out_format != Format::kNone || step.activations.data != nullptr) {
    product.result = request.out_format == Format::kNone ? Result::kActivations : Result::kCodes;
    if (product.result == Result::kActivations) problem.out = step.activations;
    if (step.activation.is_gated()) return product;
    first.pre = every_other_column(step.pre.gate, step.dtype, 0);
    second.pre = every_other_column(step.pre.gate, step.dtype, 1);
  }
  // A feature's two results make one word.
  problem.out.group_stride /= 2;
  problem.out.row_stride /= 2;
  return product;
}

}  // namespace raggedmm::plan
