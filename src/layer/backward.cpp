// The backward pass. It has the layer's inputs and its pre-activations, and repeats no product.
//
// With w a pair's router weight, g its token's gradient and a its activations, p = g * down is found without
// w. Then w's gradient is p . a (and g . down_bias), which needs no expert output; that of the activations is
// w p; and that of down is the sum of g^T (w a). One ActivationStep gives all three.
#include "layer/pass.hpp"
#include "plan/fusion.hpp"

namespace raggedmm::layer {
namespace {

bool is_wanted(const Projection& gradients) { return gradients.weights || gradients.bias; }

class Backward {
 public:
  Backward(const LayerRequest& layer, const Gradients& gradients, Executor& executor)
      : layer_(layer),
        wanted_(gradients),
        executor_(executor),
        pass_(layer, executor, layer.has_two_tensors() ? 2 : 1) {}

  void run() {
    const bool wants_router = wanted_.router_weights.data != nullptr;
    const bool wants_rows = wanted_.x.data != nullptr || (wants_router && layer_.weight_on_input);
    const bool wants_pre = wants_rows || is_wanted(wanted_.experts.gate_up) || is_wanted(wanted_.experts.up);
    const Preactivations grad_pre = wants_pre ? pass_.new_preactivations() : Preactivations{};
    through_down(grad_pre.halves, wants_pre, wants_router && !layer_.weight_on_input);
    first_parameters(grad_pre);
    if (wants_rows) through_gate_up(grad_pre);
  }

 private:
  void through_down(const Halves& grad_pre, bool wants_pre, bool wants_router) {
    const Projection& down = layer_.experts.down;
    const bool is_scaled = layer_.output_scale().data != nullptr;
    pass_.ask_for({.expert = wants_router && down.bias, .weight = is_scaled});
    const Matrix grad_rows = pass_.rows_of(wanted_.out, {});

    ActivationStep step = pass_.activation_step(pass_.given_preactivations().halves);
    step.grad_pre = grad_pre;
    if (is_scaled) step.row_weights = pass_.routing().weight_of_row;
    if (wants_router)
      step.partial_sums = executor_.new_array<float>(int64_t{step.rows} * step.partial_sums_in_row());
    if (wanted_.experts.down.weights) step.activations = new_activations();
    if ((wants_pre || wants_router) && down.weights) {
      differentiate(step, grad_rows, *down.weights);
    } else if (wanted_.experts.down.weights) {
      pass_.activate(step);
    }

    weight_gradient(wanted_.experts.down, grad_rows, step.activations);
    if (wanted_.experts.down.bias)
      bias_gradient(wanted_.experts.down, grad_rows, pass_.column_of(layer_.output_scale()));
    if (!wants_router) return;
    DotStep dot{pass_.routing(),   wanted_.router_weights,
                step.partial_sums, step.partial_sums_in_row(),
                wanted_.out,       {},
                layer_.dtype(),    layer_.dtype()};
    if (down.bias) {
      dot.rows = matrix_of(*down.bias);
      dot.rows_dtype = down.bias->dtype();
      dot.columns = layer_.hidden;
      dot.rows_are_by_expert = true;
    }
    executor_.add(dot);
  }

  // Runs the step on grad_rows * down.
  void differentiate(ActivationStep step, const Matrix& grad_rows, const Stack& down) {
    Request request = pass_.row_product(layer_.hidden, layer_.features);
    request.problem.left = grad_rows;
    request.problem.right = down.matrix(pass_.arena(), false);
    Request fused = request;
    fused.fusion = Fusion::kGradient;
    fused.step = step;
    if (plan::fuses(fused, layer_.fuse_activation)) {
      pass_.multiply(fused);
      return;
    }
    step.grad = request.problem.out = step.activations.data != nullptr ? step.activations : new_activations();
    pass_.multiply(request, &down);
    pass_.activate(step);
  }

  void first_parameters(const Preactivations& grad_pre) {
    const Projection& gate_up = wanted_.experts.gate_up;
    const Projection& up = wanted_.experts.up;
    if (gate_up.weights || up.weights) {
      const Matrix rows = pass_.rows_of(layer_.x, layer_.input_scale());
      weight_gradient(gate_up, grad_pre.gate_up, rows);
      weight_gradient(up, grad_pre.up, rows);
    }
    if (gate_up.bias || up.bias) {
      const Matrix ones = pass_.column_of({});
      bias_gradient(gate_up, grad_pre.gate_up, ones);
      bias_gradient(up, grad_pre.up, ones);
    }
  }

  void through_gate_up(const Preactivations& grad_pre) {
    const PairValues scale = layer_.input_scale();
    if (layer_.is_sorted && scale.data == nullptr && !layer_.has_two_tensors()) {
      input_gradient(layer_.experts.gate_up, grad_pre.gate_up, wanted_.x, false);
      return;
    }
    // Two tensors give two parts, which are summed in FP32 along with the slots.
    input_gradient(layer_.experts.gate_up, grad_pre.gate_up, pass_.scratch(0), true);
    if (layer_.has_two_tensors()) input_gradient(layer_.experts.up, grad_pre.up, pass_.scratch(1), true);
    if (wanted_.x.data != nullptr) pass_.combine(wanted_.x, scale);
    if (scale.data != nullptr && wanted_.router_weights.data != nullptr) {
      executor_.add(DotStep{pass_.routing(), wanted_.router_weights, nullptr, 0, layer_.x, pass_.scratch(),
                            layer_.dtype(), layer_.dtype(), layer_.hidden, layer_.has_two_tensors() ? 2 : 1});
    }
  }

  void input_gradient(const Projection& projection, const Matrix& grad, const Matrix& out,
                      bool leaves_blanks) {
    if (!projection.weights) return;
    Request request = pass_.row_product(layer_.first_width(), layer_.hidden);
    request.problem.left = grad;
    request.problem.right = projection.weights->matrix(pass_.arena(), false);
    request.problem.out = out;
    request.problem.leaves_blanks = leaves_blanks;
    pass_.multiply(request, &*projection.weights);
  }

  // out = left^T * right, over each expert's rows.
  void sum_over_rows(const Matrix& left, int32_t rows, const Matrix& right, int32_t columns,
                     const Matrix& out, DType dtype) {
    Request request = pass_.row_product(layer_.pairs(), columns);
    Problem& problem = request.problem;
    problem.shape.split = Split::kDepth;
    problem.shape.rows = rows;
    problem.left = left.transposed();
    problem.right = right;
    problem.out = out;
    problem.out_dtype = dtype;
    pass_.multiply(request);
  }

  void weight_gradient(const Projection& gradients, const Matrix& grad, const Matrix& input) {
    if (!gradients.weights) return;
    const Argument& first = gradients.weights->first();
    const bool is_column_major = first.is_column_major();
    const Matrix out = gradients.weights->matrix(pass_.arena(), is_column_major);
    if (is_column_major) {
      sum_over_rows(input, first.extent(-1), grad, first.extent(-2), out, first.dtype());
    } else {
      sum_over_rows(grad, first.extent(-2), input, first.extent(-1), out, first.dtype());
    }
  }

  // As a product with a column, the sum has a fixed order.
  void bias_gradient(const Projection& gradients, const Matrix& grad, const Matrix& column) {
    if (!gradients.bias) return;
    const Argument& bias = *gradients.bias;
    sum_over_rows(column, 1, grad, bias.extent(1), {bias.data(), bias.stride(0), 0, bias.stride(1)},
                  bias.dtype());
  }

  Matrix new_activations() { return executor_.new_matrix(layer_.pairs(), layer_.features, layer_.dtype()); }

  const LayerRequest& layer_;
  const Gradients& wanted_;
  Executor& executor_;
  Pass pass_;
};

}  // namespace

void backward(const LayerRequest& layer, const Gradients& gradients, Executor& executor) {
  Backward(layer, gradients, executor).run();
}

}  // namespace raggedmm::layer
