// The backward pass. It has the layer's inputs and its pre-activations, and repeats no product.
//
// With w a pair's router weight, g its token's gradient and a its activations, p = g * down is found without
// w. Then w's gradient is p . a (and g . down_bias), which needs no expert output; that of the activations is
// w p; and that of down is the sum of g^T (w a). One ActivationStep gives all three.
#include "layer/adapters.hpp"
#include "layer/caster.hpp"
#include "plan/fusion.hpp"

namespace raggedmm::layer {
namespace {

// One of the three projections, with what is asked of it.
struct Part {
  const Projection &own, &wanted, &buffer;
  Matrix narrow;  // its adapter's rows, for the gradient of its input

  [[nodiscard]] bool wants_weights() const { return wanted.weights || buffer.weights; }
  [[nodiscard]] bool is_wanted() const { return !wanted.is_empty() || buffer.weights; }

  [[nodiscard]] Forms forms_of_input(const Recipe& recipe) const {
    const bool in_fp8 = recipe.has_fp8_weight_gradients;
    return {.values = wanted.adapter.a || (wants_weights() && !in_fp8), .columns = wants_weights() && in_fp8};
  }
  // Of its result's gradient, which `is_multiplied` by its weights or not.
  [[nodiscard]] Forms forms_of_gradient(const Recipe& recipe, bool is_multiplied) const {
    const bool needs_values = !recipe.is_given() || own.adapter.a || wanted.bias;
    return forms_of_input(recipe) |
           Forms{.values = needs_values, .rows = recipe.is_given() && is_multiplied && own.weights};
  }
};

class Backward {
 public:
  Backward(const LayerRequest& layer, const Gradients& gradients, Executor& executor)
      : layer_(layer),
        wanted_(gradients),
        executor_(executor),
        pass_(layer, executor, layer.has_two_tensors() ? 2 : 1),
        caster_(pass_),
        gate_up_{layer.experts.gate_up, gradients.experts.gate_up, layer.buffers.gate_up},
        up_{layer.experts.up, gradients.experts.up, layer.buffers.up},
        down_{layer.experts.down, gradients.experts.down, layer.buffers.down} {}

  void run() {
    const bool wants_router = wanted_.router_weights.data != nullptr;
    const bool wants_rows = wanted_.x.data != nullptr || (wants_router && layer_.weight_on_input);
    const Differentiated<Operand> found = through_down(wants_rows, wants_router && !layer_.weight_on_input);
    find_term(gate_up_, found.gate_up.values, wants_rows);
    find_term(up_, found.up.values, wants_rows);
    first_parameters(found);
    if (wants_rows) through_gate_up(found);
  }

 private:
  void find_term(Part& part, const Matrix& grad, bool is_multiplied) {
    if (is_multiplied || part.wanted.adapter.a) part.narrow = backward_rows(pass_, part.own, grad);
  }

  Differentiated<Operand> through_down(bool wants_rows, bool wants_router) {
    const Projection& down = layer_.experts.down;
    const Recipe& recipe = layer_.recipe;
    const bool wants_pre =
        wants_rows || gate_up_.is_wanted() || up_.is_wanted() || wanted_.pre.data != nullptr;
    const bool is_multiplied = (wants_pre || wants_router) && down.weights;
    const bool is_scaled = layer_.output_scale().data != nullptr;
    pass_.ask_for(
        {.token = recipe.has_fp8_weight_gradients, .expert = wants_router && down.bias, .weight = is_scaled});
    const Operand grad = caster_.of_gradient(wanted_.out, down_.forms_of_gradient(recipe, is_multiplied));

    ActivationStep step = pass_.activation_step(pass_.given_preactivations().halves);
    if (is_scaled) step.row_weights = pass_.routing().weight_of_row;
    if (wants_router)
      step.partial_sums = executor_.new_array<float>(int64_t{step.rows} * step.partial_sums_in_row());
    step.activations = wanted_.activations;
    find_term(down_, grad.values, is_multiplied);
    const Differentiated<Operand> found = recipe.is_given()
                                              ? differentiate_in_fp8(step, grad, is_multiplied, wants_rows)
                                              : differentiate_values(step, grad, is_multiplied, wants_pre);
    if (wanted_.experts.down.bias)
      bias_gradient(wanted_.experts.down, grad.values, pass_.column_of(layer_.output_scale()));
    if (wants_router) router_gradient(step);
    return found;
  }

  // These two run the step, and find the gradients of down's matrices.
  Differentiated<Operand> differentiate_in_fp8(ActivationStep step, const Operand& grad, bool is_multiplied,
                                               bool wants_rows) {
    const Recipe& recipe = layer_.recipe;
    if (const auto& down = layer_.experts.down.weights; down && is_multiplied) {
      Request request = by_weights(down_, *down, grad, layer_.features);
      request.problem.out = step.grad = new_activations();
      pass_.multiply(request, &*down);
    }
    const auto forms_of = [&](const Part& part) {
      return is_multiplied ? part.forms_of_gradient(recipe, wants_rows) : Forms{};
    };
    const Differentiated<Operand> found = caster_.differentiate(
        step, wanted_.pre, {forms_of(gate_up_), forms_of(up_), down_.forms_of_input(recipe)});
    matrix_gradients(down_, grad, found.activations, step.row_weights);
    return found;
  }

  Differentiated<Operand> differentiate_values(ActivationStep step, const Operand& grad, bool is_multiplied,
                                               bool wants_pre) {
    const Projection& down = layer_.experts.down;
    const Preactivations grad_pre = wants_pre ? pass_.new_preactivations(wanted_.pre) : Preactivations{};
    step.grad_pre = grad_pre.halves;
    const bool needs_activations =
        step.activations.data == nullptr && down_.forms_of_input(layer_.recipe).values;
    // Weights are quantized to save memory. So the activations then borrow grad_pre's, for one more pass.
    const bool borrows = needs_activations && down.is_quantized() && has_room(step.grad_pre);
    if (borrows) {
      ActivationStep again = pass_.activation_step(step.pre);
      again.row_weights = step.row_weights;
      again.activations = step.grad_pre.gate;
      pass_.activate(again);
      matrix_gradients(down_, grad, {again.activations}, step.row_weights);
    } else if (needs_activations) {
      step.activations = new_activations();
    }
    if (is_multiplied && down.weights) {
      differentiate(step, grad, *down.weights);
    } else if (step.activations.data != nullptr) {
      pass_.activate(step);
    }
    if (!borrows) matrix_gradients(down_, grad, {step.activations}, step.row_weights);
    return {{grad_pre.gate_up}, {grad_pre.up}};
  }

  void router_gradient(const ActivationStep& step) {
    DotStep dot{pass_.routing(),   wanted_.router_weights,
                step.partial_sums, step.partial_sums_in_row(),
                wanted_.out,       {},
                layer_.dtype(),    layer_.dtype()};
    if (const auto& bias = layer_.experts.down.bias) {
      dot.rows = matrix_of(*bias);
      dot.rows_dtype = bias->dtype();
      dot.columns = layer_.hidden;
      dot.rows_are_by_expert = true;
    }
    executor_.add(dot);
  }

  // Whether its gate's half could hold activations, as a product's operand or result.
  [[nodiscard]] bool has_room(const Halves& grad_pre) const {
    return grad_pre.gate.data != nullptr && grad_pre.gate.has_aligned_rows(layer_.dtype());
  }

  // grad * weights, with the adapter's term and no result yet.
  Request by_weights(const Part& part, const Stack& weights, const Operand& grad, int32_t columns) {
    Request request = pass_.row_product(weights.first().extent(-2), columns);
    request.set_scales(grad.rows.scales, part.own.scales.scales(pass_.arena()));
    request.problem.blocks_lie_across = part.own.is_quantized() && !layer_.recipe.is_mx();
    request.problem.left = layer_.recipe.is_given() ? grad.rows.codes : grad.values;
    request.problem.right = weights.matrix(pass_.arena(), false);
    add_backward_term(pass_, part.own, part.narrow, request);
    return request;
  }

  // Runs the step on grad * down.
  void differentiate(ActivationStep step, const Operand& grad, const Stack& down) {
    Request request = by_weights(down_, down, grad, layer_.features);
    Request fused = request;
    fused.fusion = Fusion::kGradient;
    fused.step = step;
    if (plan::fuses(fused, layer_.fuse_activation)) {
      pass_.multiply(fused);
      return;
    }
    // The step reads each element before it writes one in that place.
    step.grad = step.activations;
    if (step.grad.data == nullptr)
      step.grad = has_room(step.grad_pre) ? step.grad_pre.gate : new_activations();
    request.problem.out = step.grad;
    pass_.multiply(request, &down);
    pass_.activate(step);
  }

  void first_parameters(const Differentiated<Operand>& grad_pre) {
    const Projection& gate_up = wanted_.experts.gate_up;
    const Projection& up = wanted_.experts.up;
    const Operand rows =
        caster_.of_input(gate_up_.forms_of_input(layer_.recipe) | up_.forms_of_input(layer_.recipe));
    matrix_gradients(gate_up_, grad_pre.gate_up, rows, nullptr);
    matrix_gradients(up_, grad_pre.up, rows, nullptr);
    if (gate_up.bias || up.bias) {
      const Matrix ones = pass_.column_of({});
      bias_gradient(gate_up, grad_pre.gate_up.values, ones);
      bias_gradient(up, grad_pre.up.values, ones);
    }
  }

  void through_gate_up(const Differentiated<Operand>& grad_pre) {
    const PairValues scale = layer_.input_scale();
    if (layer_.is_sorted && scale.data == nullptr && !layer_.has_two_tensors()) {
      input_gradient(gate_up_, grad_pre.gate_up, wanted_.x, false);
      return;
    }
    // Two tensors give two parts, which are summed in FP32 along with the slots.
    input_gradient(gate_up_, grad_pre.gate_up, pass_.scratch(0), true);
    if (layer_.has_two_tensors()) input_gradient(up_, grad_pre.up, pass_.scratch(1), true);
    if (wanted_.x.data != nullptr) pass_.combine(wanted_.x, scale);
    if (scale.data != nullptr && wanted_.router_weights.data != nullptr) {
      executor_.add(DotStep{pass_.routing(), wanted_.router_weights, nullptr, 0, layer_.x, pass_.scratch(),
                            layer_.dtype(), layer_.dtype(), layer_.hidden, layer_.has_two_tensors() ? 2 : 1});
    }
  }

  void input_gradient(const Part& part, const Operand& grad, const Matrix& out, bool leaves_blanks) {
    const Projection& projection = part.own;
    if (!projection.weights) return;
    Request request = by_weights(part, *projection.weights, grad, layer_.hidden);
    request.problem.out = out;
    request.problem.leaves_blanks = leaves_blanks;
    pass_.multiply(request, &*projection.weights);
  }

  // out = left^T * right, over each expert's rows. It is in FP8 if both have been transposed.
  void sum_over_rows(const Operand& left, int32_t rows, const Operand& right, int32_t columns,
                     const Matrix& out, DType dtype, bool accumulates = false) {
    Request request = pass_.row_product(layer_.rows(), columns);
    Problem& problem = request.problem;
    problem.shape.split = Split::kDepth;
    problem.shape.rows = rows;
    problem.shape.likely_rows = 0;
    problem.left = left.values.transposed();
    problem.right = right.values;
    if (left.is_transposed() && right.is_transposed()) {
      problem.shape.depth = caster_.blocks().padded_rows();
      problem.sizes = caster_.padded_sizes();
      problem.left = left.columns.codes;
      problem.right = right.columns.codes.transposed();
      request.set_scales(left.columns.scales, right.columns.scales);
    }
    problem.out = out;
    problem.out_dtype = dtype;
    problem.accumulate = accumulates;
    pass_.multiply(request);
  }

  // Of the weights and of their adapter. `input` already has any `row_weights` in it.
  void matrix_gradients(const Part& part, const Operand& grad, const Operand& input,
                        const float* row_weights) {
    if (part.wanted.weights) weight_gradient(*part.wanted.weights, grad, input, false);
    if (part.buffer.weights) weight_gradient(*part.buffer.weights, grad, input, true);
    const Adapter& adapter = part.wanted.adapter;
    if (adapter.a) weight_gradient(*adapter.a, {part.narrow}, input, false);
    if (adapter.b) weight_gradient(*adapter.b, grad, {kept_rows(pass_, part.own, row_weights)}, false);
  }

  void weight_gradient(const Stack& gradient, const Operand& grad, const Operand& input, bool accumulates) {
    const Argument& first = gradient.first();
    const bool is_column_major = first.is_column_major();
    const Matrix out = gradient.matrix(pass_.arena(), is_column_major);
    if (is_column_major) {
      sum_over_rows(input, first.extent(-1), grad, first.extent(-2), out, first.dtype(), accumulates);
    } else {
      sum_over_rows(grad, first.extent(-2), input, first.extent(-1), out, first.dtype(), accumulates);
    }
  }

  // As a product with a column, the sum has a fixed order.
  void bias_gradient(const Projection& gradients, const Matrix& grad, const Matrix& column) {
    if (!gradients.bias) return;
    const Argument& bias = *gradients.bias;
    sum_over_rows({column}, 1, {grad}, bias.extent(1), {bias.data(), bias.stride(0), 0, bias.stride(1)},
                  bias.dtype());
  }

  Matrix new_activations() { return executor_.new_matrix(layer_.rows(), layer_.features, layer_.dtype()); }

  const LayerRequest& layer_;
  const Gradients& wanted_;
  Executor& executor_;
  Pass pass_;
  Caster caster_;
  Part gate_up_, up_, down_;
};

}  // namespace

void backward(const LayerRequest& layer, const Gradients& gradients, Executor& executor) {
  Backward(layer, gradients, executor).run();
}

}  // namespace raggedmm::layer
