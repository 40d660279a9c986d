// The forward pass. Fused, it is four launches, or three for one token, which needs no sort:
//
//   sort -> gather, gate_up and activation -> down -> combine
#include "layer/pass.hpp"
#include "runtime/choice.hpp"

namespace raggedmm::layer {
namespace {

// out = left * weights^T + bias
Request product_of(const Pass& pass, const Projection& projection, const Stack& weights, const Matrix& left,
                   const Matrix& out) {
  Request request = pass.row_product(weights.first().extent(-1), weights.first().extent(-2));
  Problem& problem = request.problem;
  problem.left = left;
  problem.right = weights.matrix(Table::kRight, true);
  problem.out = out;
  problem.bias = bias_matrix(projection, 0, problem);
  return request;
}

void project(Pass& pass, const Projection& projection, const Matrix& left, const Matrix& out) {
  if (projection.weights)
    pass.multiply(product_of(pass, projection, *projection.weights, left, out), &*projection.weights);
}

// The first product with the activation in its epilogue, if that can be done. It has no `left` yet.
std::optional<Request> fused_product(const LayerRequest& layer, const Pass& pass,
                                     const ActivationStep& step) {
  const Projection& gate = layer.experts.gate_up;
  const Projection& up = layer.has_two_tensors() ? layer.experts.up : gate;
  if (!layer.products.on_gpu || layer.fuse_activation == RAGGEDMM_DO_NOT_FUSE || !gate.weights ||
      !up.weights || gate.weights->is_list() != up.weights->is_list()) {
    return std::nullopt;
  }
  const bool has_up = layer.activation.is_gated() && layer.order != RAGGEDMM_INTERLEAVED;
  Request request = pass.row_product(layer.hidden, has_up ? layer.features : layer.first_width());
  request.fusion = Fusion::kActivation;
  request.step = step;
  Problem& problem = request.problem;
  const int32_t gate_row = layer.order == RAGGEDMM_UP_FIRST ? layer.features : 0;
  problem.right = gate.weights->matrix(Table::kRight, true, gate_row);
  problem.bias = bias_matrix(gate, gate_row, problem);
  if (has_up) {
    const int32_t up_row = layer.has_two_tensors() ? 0 : layer.features - gate_row;
    problem.has_up = true;
    problem.up = up.weights->matrix(Table::kUp, true, up_row);
    problem.up_bias = bias_matrix(up, up_row, problem);
  }
  return runtime::can_fuse(request) ? std::optional(request) : std::nullopt;
}

bool gathers_in_product(const LayerRequest& layer, const Request& product) {
  constexpr int32_t kCopiedElements = 8;
  const bool is_possible = !layer.is_sorted && layer.input_scale().data == nullptr &&
                           !product.problem.has_lists() && layer.x.has_aligned_rows(layer.dtype()) &&
                           layer.hidden % kCopiedElements == 0;
  if (layer.fuse_gather != RAGGEDMM_FUSION_DEFAULT) return is_possible && layer.fuse_gather == RAGGEDMM_FUSE;
  return is_possible && runtime::is_worth_gathering(product);
}

}  // namespace

void forward(const LayerRequest& layer, Chain& chain) {
  Pass pass(layer, chain, 1);
  Preactivations pre = pass.given_preactivations();
  ActivationStep step = pass.activation_step(pre.halves);
  step.activations = chain.new_matrix(layer.pairs(), layer.features, layer.dtype());

  std::optional<Request> fused = fused_product(layer, pass, step);
  if (fused) {
    if (!gathers_in_product(layer, *fused)) {
      fused->problem.left = pass.rows_of(layer.x, layer.input_scale());
    } else if (layer.tokens == 1 && layer.pre.data == nullptr) {
      pass.skip_sort();
      fused->problem.left = {layer.x.data, 0, 0, 1};
    } else {
      pass.ask_for({.token = true});
      fused->problem.left = layer.x;
      fused->left_rows = pass.routing().token_of_row;
    }
    pass.multiply(*fused);
  } else {
    if (layer.pre.data == nullptr) pre = pass.new_preactivations();
    step.pre = pre.halves;
    const Matrix rows = pass.rows_of(layer.x, layer.input_scale());
    project(pass, layer.experts.gate_up, rows, pre.gate_up);
    project(pass, layer.experts.up, rows, pre.up);
    chain.run(step);
  }

  const auto& down = layer.experts.down.weights;
  if (!down) return;
  const bool combines = !layer.is_sorted || layer.output_scale().data != nullptr;
  Request last =
      product_of(pass, layer.experts.down, *down, step.activations, combines ? pass.scratch() : layer.out);
  last.problem.leaves_blanks = combines;
  last.starts_early = fused.has_value();
  pass.multiply(last, &*down);
  if (combines) pass.combine(layer.out, layer.output_scale());
}

}  // namespace raggedmm::layer
