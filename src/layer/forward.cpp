// Fused, a forward pass is four launches, or three for one token, which needs no sort:
//
//   sort -> gather, gate_up and activation -> down -> combine
//
// With FP8 activations, one more kernel quantizes the tokens, and the first product quantizes again.
#include "layer/forward.hpp"

#include "layer/adapters.hpp"
#include "layer/block.hpp"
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

int32_t first_gate_row(const LayerRequest& layer) {
  return layer.order == RAGGEDMM_UP_FIRST ? layer.features : 0;
}

}  // namespace

// The first product with the activation in its epilogue, if that can be done, and the quantizing too. It has
// no `left` or results yet.
std::optional<Request> Forward::fused_product() const {
  const Projection& gate = layer_.experts.gate_up;
  const Projection& up = layer_.has_two_tensors() ? layer_.experts.up : gate;
  if (!gate.weights || !up.weights || gate.weights->is_list() != up.weights->is_list() ||
      gate.scales.format() != up.scales.format()) {
    return std::nullopt;
  }
  // Both strips of a tile share their narrow rows, and those come from values.
  if ((layer_.has_two_tensors() || layer_.activation_format != Format::kNone) &&
      (gate.adapter.a || up.adapter.a))
    return std::nullopt;
  const bool has_up = layer_.activation.is_gated() && layer_.order != RAGGEDMM_INTERLEAVED;
  Request request = pass_.row_product(layer_.hidden, has_up ? layer_.features : layer_.first_width());
  request.fusion = Fusion::kActivation;
  request.step = pass_.activation_step(pass_.given_preactivations().halves);
  request.low_rank.rank = gate.adapter.rank();
  Problem& problem = request.problem;
  problem.has_up = has_up;
  const int32_t gate_row = first_gate_row(layer_);
  request.set_scales({.format = layer_.activation_format}, gate.scales.scales(pass_.arena(), gate_row));
  problem.right = gate.weights->matrix(pass_.arena(), true, gate_row);
  problem.bias = bias_matrix(gate, gate_row, problem);
  if (has_up) {
    const int32_t up_row = layer_.has_two_tensors() ? 0 : layer_.features - gate_row;
    request.scales.up = up.scales.scales(pass_.arena(), up_row);
    if (!request.scales.up.is_like(request.scales.right)) return std::nullopt;
    problem.up = up.weights->matrix(pass_.arena(), true, up_row);
    problem.up_bias = bias_matrix(up, up_row, problem);
  }
  // A global scale that is not calibrated needs all of the activations first.
  request.out_global_scale = static_cast<const float*>(layer_.activations_global_scale.data);
  const bool knows_scale = !has_global_scale(layer_.activation_format) || request.out_global_scale != nullptr;
  if (layer_.activation_format != Format::kNone && knows_scale && layer_.activation.is_gated() &&
      !layer_.experts.down.adapter.a) {
    request.out_format = layer_.activation_format;
    if (plan::fuses(request, layer_.fuse_activation)) return request;
    request.out_format = Format::kNone;
  }
  return plan::fuses(request, layer_.fuse_activation) ? std::optional(request) : std::nullopt;
}

bool Forward::gathers_in(const Request& product) const {
  const Format format = layer_.activation_format;
  const bool is_readable =
      format != layer_.x_scales.format ||
      layer_.x.has_aligned_rows(format == Format::kNone ? layer_.dtype() : DType::kUInt8);
  return !layer_.is_sorted && layer_.input_scale().data == nullptr && is_readable &&
         layer_.hidden % kOctet == 0 && plan::gathers(product, layer_.fuse_gather);
}

void Forward::set_rows(Request& product) {
  const bool needs_no_sort = layer_.tokens == 1 && layer_.has_ids() && layer_.rows() == layer_.pairs() &&
                             !keeps_preactivations() && product.low_rank.rank == 0;
  QuantizedMatrix rows;
  if (!gathers_in(product)) {
    rows = pass_.input_rows();
  } else if (needs_no_sort) {
    pass_.skip_sort();
    rows = tokens_ = pass_.tokens();
    rows.codes.row_stride = rows.scales.blocks.row_stride = 0;
  } else {
    pass_.ask_for({.token = true});
    product.left_rows = pass_.routing().token_of_row;
    rows = tokens_ = pass_.tokens();
  }
  product.problem.left = rows.codes;
  product.set_scales(rows.scales, product.scales.right);
}

void Forward::activate_in(Request product) {
  set_rows(product);
  if (product.out_format != Format::kNone) {
    activations_ = pass_.executor().new_quantized(layer_.rows(), layer_.features, product.out_format);
    activations_.scales.global = layer_.activations_global_scale;
    product.problem.out = activations_.codes;
    product.out_scales = activations_.scales.blocks;
    pass_.multiply(product);
    return;
  }
  product.step.activations = activation_values_ =
      pass_.executor().new_matrix(layer_.rows(), layer_.features, layer_.dtype());
  add_forward_term(pass_, layer_.experts.gate_up, product.problem.left, product);
  if (LowRank& term = product.low_rank; product.problem.has_up) {
    term.up = term.right.moved(layer_.dtype(), 0, layer_.features - first_gate_row(layer_));
    term.right = term.right.moved(layer_.dtype(), 0, first_gate_row(layer_));
  }
  pass_.multiply(product);
  activations_ = pass_.activation_rows(activation_values_);
}

void Forward::activate_apart() {
  const Preactivations pre =
      keeps_preactivations() ? pass_.given_preactivations() : pass_.new_preactivations();
  const QuantizedMatrix rows = pass_.input_rows();
  const bool needs_values = layer_.experts.gate_up.adapter.a || layer_.experts.up.adapter.a;
  const Matrix values = needs_values && rows.scales.format != Format::kNone
                            ? pass_.rows_of(layer_.x, layer_.input_scale())
                            : rows.codes;
  project(pass_, layer_.experts.gate_up, rows, values, pre.gate_up);
  project(pass_, layer_.experts.up, rows, values, pre.up);
  if (layer_.products.on_gpu && layer_.activation_format == Format::kFp8Block1x128 &&
      !layer_.experts.down.adapter.a && layer_.fuse_activation != RAGGEDMM_DO_NOT_FUSE) {
    activations_ = pass_.activation_rows(pre.halves);
    return;
  }
  ActivationStep step = pass_.activation_step(pre.halves);
  step.activations = activation_values_ =
      pass_.executor().new_matrix(layer_.rows(), layer_.features, layer_.dtype());
  pass_.activate(step);
  activations_ = pass_.activation_rows(activation_values_);
}

void Forward::find_activations() {
  const std::optional<Request> fused = fused_product();
  fused ? activate_in(*fused) : activate_apart();
  pass_.quantize_preactivations();
}

bool Forward::keeps_preactivations() const { return pass_.given_preactivations().gate_up.data != nullptr; }

bool Forward::combines() const {
  return !layer_.is_sorted || layer_.output_scale().data != nullptr || layer_.addend.values.data != nullptr ||
         layer_.shared_output.values.data != nullptr;
}

void Forward::project_down() {
  const Projection& down = layer_.experts.down;
  if (!down.weights) return;
  Request product =
      product_of(pass_, down, *down.weights, activations_, combines() ? pass_.scratch() : layer_.out);
  product.problem.leaves_blanks = combines();
  add_forward_term(pass_, down, activation_values_, product);
  pass_.multiply(product, &*down.weights);
}

void Forward::combine(const Addend& shared_output) {
  if (combines()) pass_.combine(layer_.out, layer_.output_scale(), shared_output, layer_.addend);
}

void forward(const LayerRequest& layer, Executor& executor) {
  if (layer.route) {
    block(layer, *layer.route, executor);
    return;
  }
  Forward pass(layer, executor);
  pass.find_activations();
  pass.project_down();
  pass.combine(layer.shared_output);
}

}  // namespace raggedmm::layer
