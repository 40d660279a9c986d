// The forward pass. Fused, it is four launches, or three for one token, which needs no sort:
//
//   sort -> gather, gate_up and activation -> down -> combine
//
// With FP8 activations, a kernel after the sort quantizes and gathers, and the first product quantizes again.
#include "layer/adapters.hpp"
#include "layer/pass.hpp"
#include "plan/fusion.hpp"

namespace raggedmm::layer {
namespace {

// out = left * weights^T + bias
Request product_of(const Pass& pass, const Projection& projection, const Stack& weights,
                   const QuantizedMatrix& left, const Matrix& out) {
  const auto depth = static_cast<int32_t>(projection.scales.elements_in(weights.first().extent(-1)));
  Request request = pass.row_product(depth, weights.first().extent(-2));
  request.set_scales(left.scales, projection.scales.scales(pass.arena()));
  Problem& problem = request.problem;
  problem.left = left.codes;
  problem.right = weights.matrix(pass.arena(), true);
  problem.out = out;
  problem.bias = bias_matrix(projection, 0, problem);
  return request;
}

// `values` are what `left` was quantized from.
void project(Pass& pass, const Projection& projection, const QuantizedMatrix& left, const Matrix& values,
             const Matrix& out) {
  if (!projection.weights) return;
  Request request = product_of(pass, projection, *projection.weights, left, out);
  add_forward_term(pass, projection, values, request);
  pass.multiply(request, &*projection.weights);
}

// What the second product takes, and the values that an adapter takes.
struct Activations {
  QuantizedMatrix rows;
  Matrix values;
};

int32_t first_gate_row(const LayerRequest& layer) {
  return layer.order == RAGGEDMM_UP_FIRST ? layer.features : 0;
}

// The first product with the activation in its epilogue, if that can be done. It has no `left` or results
// yet.
std::optional<Request> fused_product(const LayerRequest& layer, const Pass& pass,
                                     const ActivationStep& step) {
  const Projection& gate = layer.experts.gate_up;
  const Projection& up = layer.has_two_tensors() ? layer.experts.up : gate;
  if (!gate.weights || !up.weights || gate.weights->is_list() != up.weights->is_list() ||
      gate.scales.format() != up.scales.format()) {
    return std::nullopt;
  }
  const bool needs_values = layer.experts.down.adapter.a && layer.activation_format != Format::kNone;
  // Both strips of a tile share their narrow rows.
  if ((layer.has_two_tensors() && (gate.adapter.a || up.adapter.a)) || needs_values) return std::nullopt;
  const bool has_up = layer.activation.is_gated() && layer.order != RAGGEDMM_INTERLEAVED;
  Request request = pass.row_product(layer.hidden, has_up ? layer.features : layer.first_width());
  request.fusion = Fusion::kActivation;
  request.step = step;
  request.out_format = layer.activation_format;
  request.low_rank.rank = gate.adapter.rank();
  Problem& problem = request.problem;
  problem.has_up = has_up;
  const int32_t gate_row = first_gate_row(layer);
  request.set_scales({.format = layer.activation_format}, gate.scales.scales(pass.arena(), gate_row));
  problem.right = gate.weights->matrix(pass.arena(), true, gate_row);
  problem.bias = bias_matrix(gate, gate_row, problem);
  if (has_up) {
    const int32_t up_row = layer.has_two_tensors() ? 0 : layer.features - gate_row;
    request.scales.up = up.scales.scales(pass.arena(), up_row);
    problem.up = up.weights->matrix(pass.arena(), true, up_row);
    problem.up_bias = bias_matrix(up, up_row, problem);
  }
  return plan::fuses(request, layer.fuse_activation) ? std::optional(request) : std::nullopt;
}

bool gathers_in_product(const LayerRequest& layer, const Request& product) {
  constexpr int32_t kCopiedElements = 8;
  return !layer.is_sorted && layer.input_scale().data == nullptr && layer.x.has_aligned_rows(layer.dtype()) &&
         layer.hidden % kCopiedElements == 0 && plan::gathers(product, layer.fuse_gather);
}

Activations activate_in_product(const LayerRequest& layer, Executor& executor, Pass& pass, Request product) {
  product.step.activations = executor.new_matrix(layer.pairs(), layer.features, layer.dtype());
  if (!gathers_in_product(layer, product)) {
    product.problem.left = pass.rows_of(layer.x, layer.input_scale());
  } else if (layer.tokens == 1 && layer.pre.data == nullptr && product.low_rank.rank == 0) {
    pass.skip_sort();
    product.problem.left = {layer.x.data, 0, 0, 1};
  } else {
    pass.ask_for({.token = true});
    product.problem.left = layer.x;
    product.left_rows = pass.routing().token_of_row;
  }
  add_forward_term(pass, layer.experts.gate_up, product.problem.left, product);
  if (LowRank& term = product.low_rank; product.problem.has_up) {
    term.up = term.right.moved(layer.dtype(), 0, layer.features - first_gate_row(layer));
    term.right = term.right.moved(layer.dtype(), 0, first_gate_row(layer));
  }
  pass.multiply(product);
  return {{product.step.activations}, product.step.activations};
}

Activations quantize_in_product(const LayerRequest& layer, Executor& executor, Pass& pass, Request product) {
  const QuantizedMatrix rows = pass.input_rows();
  const QuantizedMatrix activations =
      executor.new_quantized(layer.pairs(), layer.features, layer.activation_format);
  product.set_scales(rows.scales, product.scales.right);
  product.problem.left = rows.codes;
  product.problem.out = activations.codes;
  product.out_scales = activations.scales.blocks;
  pass.multiply(product);
  return {activations};
}

Activations activate_apart(const LayerRequest& layer, Executor& executor, Pass& pass) {
  const Preactivations pre =
      layer.pre.data != nullptr ? pass.given_preactivations() : pass.new_preactivations();
  ActivationStep step = pass.activation_step(pre.halves);
  step.activations = executor.new_matrix(layer.pairs(), layer.features, layer.dtype());
  const QuantizedMatrix rows = pass.input_rows();
  const bool needs_values = layer.experts.gate_up.adapter.a || layer.experts.up.adapter.a;
  const Matrix values = needs_values && rows.scales.format != Format::kNone
                            ? pass.rows_of(layer.x, layer.input_scale())
                            : rows.codes;
  project(pass, layer.experts.gate_up, rows, values, pre.gate_up);
  project(pass, layer.experts.up, rows, values, pre.up);
  pass.activate(step);
  return {pass.activation_rows(step.activations), step.activations};
}

}  // namespace

void forward(const LayerRequest& layer, Executor& executor) {
  Pass pass(layer, executor, 1);
  const std::optional<Request> fused =
      fused_product(layer, pass, pass.activation_step(pass.given_preactivations().halves));
  const auto activate =
      layer.activation_format == Format::kNone ? &activate_in_product : &quantize_in_product;
  const Activations activations =
      fused ? activate(layer, executor, pass, *fused) : activate_apart(layer, executor, pass);

  const auto& down = layer.experts.down.weights;
  if (!down) return;
  const bool combines = !layer.is_sorted || layer.output_scale().data != nullptr;
  Request last =
      product_of(pass, layer.experts.down, *down, activations.rows, combines ? pass.scratch() : layer.out);
  last.problem.leaves_blanks = combines;
  add_forward_term(pass, layer.experts.down, activations.values, last);
  last.starts_early = fused.has_value() && last.low_rank.rank == 0;
  pass.multiply(last, &*down);
  if (combines) pass.combine(layer.out, layer.output_scale());
}

}  // namespace raggedmm::layer
