#include "validate/layer_training.hpp"

#include <algorithm>
#include <cinttypes>

namespace raggedmm {
namespace {

// A row for each pair, which `is_multiplied` in place or not.
Matrix dense_rows_of(const Argument& tensor, bool is_multiplied) {
  Matrix rows = matrix_of(tensor);
  const bool is_empty = tensor.extent(0) == 0 || tensor.extent(1) == 0;
  RAGGEDMM_REQUIRE(is_empty || tensor.extent(1) == 1 || rows.column_stride == 1,
                   "%s has strides %s, expected dense rows", tensor.name().data(),
                   tensor.strides_text().data());
  rows.column_stride = 1;
  if (tensor.extent(0) == 1 && is_multiplied) rows.row_stride = round_up(tensor.extent(1), kAlignedColumns);
  RAGGEDMM_REQUIRE(is_empty || !is_multiplied || rows.has_aligned_rows(tensor.dtype()),
                   "%s has address %p and strides %s, expected rows that are aligned to 16 bytes",
                   tensor.name().data(), tensor->data, tensor.strides_text().data());
  return rows;
}

Argument read_codes(const raggedmm_tensor* given, const Argument& x, LayerRequest& layer) {
  const Argument pre("preactivations", given, 2, 2);
  const auto codes = round_up<int64_t>(layer.pre_width(), 16);
  const int64_t scale_bytes = ceil_div<int64_t>(layer.pre_width(), kFp8Block) * size_of(DType::kFloat32);
  pre.require_dtype({DType::kUInt8});
  pre.require_shape({layer.rows(), round_up<int64_t>(codes + scale_bytes, 32)});
  pre.require_device_of(x);
  const Matrix rows = dense_rows_of(pre, true);
  Matrix scales = rows.moved(DType::kUInt8, 0, codes);
  scales.row_stride /= size_of(DType::kFloat32);
  layer.pre_codes = {rows, {.format = Format::kFp8Block1x128, .blocks = scales}};
  return pre;
}

}  // namespace

void read_recipe(const raggedmm_layer_args& args, LayerRequest& layer) {
  if (args.recipe == 0) return;
  const auto has = [&](raggedmm_recipe flag) { return (args.recipe & flag) != 0; };
  const bool is_mx = has(RAGGEDMM_MXFP8_RECIPE);
  RAGGEDMM_REQUIRE(
      has(RAGGEDMM_BLOCK_FP8) != is_mx && args.recipe > 0 && args.recipe < int64_t{2} * RAGGEDMM_MXFP8_RECIPE,
      "recipe is %" PRId64
      ", expected RAGGEDMM_BLOCK_FP8 or RAGGEDMM_MXFP8_RECIPE, with other flags of raggedmm_recipe",
      args.recipe);
  RAGGEDMM_REQUIRE(
      !is_mx || !(has(RAGGEDMM_POWER_OF_TWO_SCALES) || has(RAGGEDMM_FP8_PREACTIVATIONS)),
      "recipe has %s, expected that only with RAGGEDMM_BLOCK_FP8",
      has(RAGGEDMM_POWER_OF_TWO_SCALES) ? "RAGGEDMM_POWER_OF_TWO_SCALES" : "RAGGEDMM_FP8_PREACTIVATIONS");
  const Format rows = layer.activation_format = is_mx ? Format::kMxFp8 : Format::kFp8Block1x128;
  RAGGEDMM_REQUIRE(args.activation_format == 0 || args.activation_format == static_cast<int64_t>(rows),
                   "activation_format is %s, expected none or %s with a recipe",
                   name_of(checked_format("activation_format", args.activation_format)), name_of(rows));
  layer.recipe = {rows, is_mx ? rows : Format::kFp8Block128x128,
                  fp8_rounding(has(RAGGEDMM_POWER_OF_TWO_SCALES)), !has(RAGGEDMM_BF16_WEIGHT_GRADIENTS),
                  has(RAGGEDMM_FP8_PREACTIVATIONS)};
}

void require_casts(const LayerRequest& layer) {
  if (!layer.recipe.is_given()) return;
  for (const Projection* each : layer.experts.all()) {
    RAGGEDMM_REQUIRE(!each->weights || each->scales.format() == layer.recipe.weights,
                     "%s is %s, expected %s with a recipe", each->weights->name(),
                     name_of(each->scales.format()), name_of(layer.recipe.weights));
  }
  RAGGEDMM_REQUIRE(
      !layer.recipe.is_mx() || (layer.hidden | layer.features) % block_columns(Format::kMxFp8) == 0,
      "H is %d and I is %d, expected multiples of 32 with the MXFP8 recipe", layer.hidden, layer.features);
  RAGGEDMM_REQUIRE(!layer.recipe.keeps_codes || !layer.experts.has_adapters(),
                   "the recipe keeps FP8 pre-activations, expected 16-bit ones beside a LoRA");
}

Maybe router_weights_of(const char* name, const raggedmm_tensor* tensor, const LayerRequest& layer,
                        const Argument& x) {
  const Maybe weights = maybe(name, tensor, layer.has_ids() ? 2 : 1);
  if (!weights) return weights;
  require_router_weights(*weights, x);
  if (!layer.has_ids()) {
    weights->require_shape({layer.tokens});
  } else {
    weights->require_shape({layer.tokens, layer.top_k});
  }
  return weights;
}

Experts read_outputs(const raggedmm_experts* given, ExpertsRole role, const Argument& x,
                     const LayerRequest& layer, Outputs& outputs) {
  const Experts experts = experts_of(given, role);
  require_owners(experts, role, layer.experts, layer.recipe.is_given());
  require_fitting(experts, role, layer.experts, x, layer.holds_both_halves());
  experts.for_each_tensor([&](const Argument& each) { outputs.add(each); });
  return experts;
}

Argument read_preactivations(const raggedmm_tensor* given, const Argument& x, LayerRequest& layer) {
  if (layer.recipe.keeps_codes) return read_codes(given, x, layer);
  const bool has_adapters = layer.experts.has_adapters();
  const int64_t width = has_adapters ? std::max<int64_t>(layer.kept_column(nullptr),
                                                         Argument("preactivations", given, 2, 2).extent(1))
                                     : layer.pre_width();
  const Argument pre = matrix_like("preactivations", given, layer.rows(), width, x);
  layer.pre = dense_rows_of(pre, has_adapters);
  return pre;
}

Argument read_gradients(const raggedmm_layer_gradients& given, const Argument& x, LayerRequest& layer,
                        Outputs& outputs) {
  Gradients& gradients = layer.gradients.emplace();
  const Argument out = matrix_like("out's gradient", given.out, layer.tokens, layer.hidden, x);
  gradients.out = matrix_of(out);
  if (given.x != nullptr) {
    const Argument grad_x = matrix_like("x's gradient", given.x, layer.tokens, layer.hidden, x);
    gradients.x = matrix_of(grad_x);
    outputs.add(grad_x);
  }
  if (const Maybe weights =
          router_weights_of("the router weights' gradient", given.router_weights, layer, x)) {
    gradients.router_weights = pair_values_of(*weights);
    outputs.add(*weights);
  }
  if (given.experts != nullptr)
    gradients.experts = read_outputs(given.experts, ExpertsRole::kGradients, x, layer, outputs);
  for (size_t i = 0; i < layer.buffers.all().size(); ++i) {
    const auto& own = gradients.experts.all()[i]->weights;
    RAGGEDMM_REQUIRE(!own || !layer.buffers.all()[i]->weights,
                     "%s is asked for, expected NULL, as it is added to a buffer", own->name());
  }
  const auto delayed = [&](const char* name, const raggedmm_tensor* tensor, int64_t columns) {
    if (tensor == nullptr) return Matrix{};
    const Argument rows = matrix_like(name, tensor, layer.rows(), columns, x);
    outputs.add(rows);
    return dense_rows_of(rows, true);
  };
  gradients.pre = delayed("the preactivations' gradient", given.preactivations, layer.aligned_pre_width());
  gradients.activations = delayed("activations", given.activations, layer.features);
  return out;
}

}  // namespace raggedmm
