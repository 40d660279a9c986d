#include "layer/adapters.hpp"

#include <cmath>
#include <optional>
#include <utility>

#include "plan/operands.hpp"
#include "plan/variant_choice.hpp"

namespace raggedmm::layer {
namespace {

using pipeline::Major;

// A factor as a product's `right`: where it lies if that will do, and else a copy. No `major` stands for
// either.
Matrix operand_of(const Pass& pass, const Stack& factor, bool is_transposed, std::optional<Major> major) {
  const LayerRequest& layer = pass.layer();
  const Argument& tensor = factor.first();
  const int32_t depth = tensor.extent(is_transposed ? 2 : 1);
  const int32_t columns = tensor.extent(is_transposed ? 1 : 2);
  Problem problem = pass.row_product(depth, columns).problem;
  problem.right = factor.matrix(pass.arena(), is_transposed);
  if (!major) major = plan::major_of(problem, plan::Side::kRight).value_or(Major::kK);
  const bool is_readable = !layer.products.on_gpu || plan::is_readable(problem, plan::Side::kRight, *major);
  if (is_readable && tensor.dtype() == layer.dtype()) return problem.right;

  const bool is_k_major = *major == Major::kK;
  const auto [lines, length] = is_k_major ? std::pair(columns, depth) : std::pair(depth, columns);
  const Matrix copy = pass.executor().new_matrix(lines, length, layer.dtype(), layer.expert_count());
  pass.executor().add(CopyStep{layer.expert_count(), lines, length,
                               is_k_major ? problem.right.transposed() : problem.right, copy, tensor.dtype(),
                               layer.dtype()});
  return is_k_major ? copy.transposed() : copy;
}

Matrix new_narrow_rows(const Pass& pass, const Adapter& adapter) {
  return pass.executor().new_matrix(pass.layer().rows(), adapter.rank(), pass.layer().dtype());
}

void scale_rows(const Pass& pass, const Adapter& adapter, const Matrix& from, const Matrix& to, float scale,
                const float* row_weights) {
  const LayerRequest& layer = pass.layer();
  pass.executor().add(CopyStep{1, layer.rows(), adapter.rank(), from, to, layer.dtype(), layer.dtype(), scale,
                               row_weights, pass.used_rows()});
}

// Into `narrow`, if that has data. If there are `sources`, each row is that one of `rows`.
Matrix narrow_rows(Pass& pass, const Adapter& adapter, const Stack& first, const Matrix& rows,
                   const int32_t* sources, bool is_forward, Matrix narrow) {
  if (narrow.data == nullptr) narrow = new_narrow_rows(pass, adapter);
  Request request = pass.row_product(first.first().extent(is_forward ? 2 : 1), adapter.rank());
  request.problem.left = rows;
  request.problem.right = operand_of(pass, first, is_forward, std::nullopt);
  request.problem.out = narrow;
  if (sources != nullptr) {
    request.left_rows = sources;
    request.fusion = Fusion::kActivation;
    request.step = pass.activation_step({.gate = narrow});
    request.step.features = adapter.rank();
  }
  // The scale comes after the rounding. A power of two may as well come before it.
  int exponent = 0;
  if (std::frexp(adapter.scale, &exponent) == 0.5F) request.problem.scale = adapter.scale;
  if (request.on_gpu && !plan::has_variant(request)) request.problem.scale = 1;
  pass.multiply(request);
  if (adapter.scale != request.problem.scale)
    scale_rows(pass, adapter, narrow, narrow, adapter.scale, nullptr);
  return narrow;
}

// A kernel reads the second factor in the same way as the weights.
LowRank term_of(const Pass& pass, const Matrix& narrow, const Stack& second, bool is_forward,
                const Request& product) {
  return {second.first().extent(is_forward ? 2 : 1), narrow,
          operand_of(pass, second, is_forward, plan::major_of(product.problem, plan::Side::kRight))};
}

Matrix kept_in_preactivations(const LayerRequest& layer, const Projection& projection) {
  return layer.pre.moved(layer.dtype(), 0, layer.kept_column(&projection));
}

}  // namespace

void add_forward_term(Pass& pass, const Projection& projection, const Matrix& rows, Request& product) {
  const Adapter& adapter = projection.adapter;
  if (!adapter.a || !adapter.b || pass.layer().expert_count() == 0) return;
  const Matrix narrow = narrow_rows(pass, adapter, *adapter.a, rows, product.left_rows, true,
                                    kept_in_preactivations(pass.layer(), projection));
  product.low_rank = term_of(pass, narrow, *adapter.b, true, product);
}

Matrix backward_rows(Pass& pass, const Projection& projection, const Matrix& grad) {
  const Adapter& adapter = projection.adapter;
  if (!adapter.b || pass.layer().expert_count() == 0) return {};
  return narrow_rows(pass, adapter, *adapter.b, grad, nullptr, false, {});
}

void add_backward_term(const Pass& pass, const Projection& projection, const Matrix& narrow,
                       Request& product) {
  const Adapter& adapter = projection.adapter;
  if (adapter.a && pass.layer().expert_count() > 0)
    product.low_rank = term_of(pass, narrow, *adapter.a, false, product);
}

Matrix kept_rows(const Pass& pass, const Projection& projection, const float* row_weights) {
  const Matrix kept = kept_in_preactivations(pass.layer(), projection);
  if (row_weights == nullptr) return kept;
  const Matrix weighted = new_narrow_rows(pass, projection.adapter);
  scale_rows(pass, projection.adapter, kept, weighted, 1, row_weights);
  return weighted;
}

}  // namespace raggedmm::layer
