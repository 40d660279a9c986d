#include "validate/layer_training.hpp"

#include <algorithm>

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

}  // namespace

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
  require_owners(experts, role, layer.experts);
  require_fitting(experts, role, layer.experts, x, layer.holds_both_halves());
  experts.for_each_tensor([&](const Argument& each) { outputs.add(each); });
  return experts;
}

Argument read_preactivations(const raggedmm_tensor* given, const Argument& x, LayerRequest& layer) {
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
