#include "layer/adapters.hpp"

#include "plan/operands.hpp"

namespace raggedmm::layer {
namespace {

// A factor as a product's `right`: where it lies if that will do, and else a copy.
Matrix operand_of(const Pass& pass, const Stack& factor, bool is_transposed) {
  const LayerRequest& layer = pass.layer();
  const Argument& tensor = factor.first();
  const int32_t rows = tensor.extent(1);
  const int32_t columns = tensor.extent(2);
  Problem problem = pass.row_product(is_transposed ? columns : rows, is_transposed ? rows : columns).problem;
  problem.right = factor.matrix(pass.arena(), is_transposed);
  const bool is_readable = !layer.products.on_gpu || plan::major_of(problem, plan::Side::kRight);
  if (is_readable && tensor.dtype() == layer.dtype()) return problem.right;

  const Matrix copy = pass.executor().new_matrix(rows, columns, layer.dtype(), layer.expert_count());
  pass.executor().add(
      CopyStep{layer.expert_count(), rows, columns, matrix_of(tensor), copy, tensor.dtype(), layer.dtype()});
  return is_transposed ? copy.transposed() : copy;
}

Matrix new_narrow_rows(const Pass& pass, const Adapter& adapter) {
  return pass.executor().new_matrix(pass.layer().pairs(), adapter.rank(), pass.layer().dtype());
}

void scale_rows(const Pass& pass, const Adapter& adapter, const Matrix& from, const Matrix& to, float scale,
                const float* row_weights) {
  const LayerRequest& layer = pass.layer();
  pass.executor().add(CopyStep{1, layer.pairs(), adapter.rank(), from, to, layer.dtype(), layer.dtype(),
                               scale, row_weights, pass.used_rows()});
}

LowRank term_of(Pass& pass, const Adapter& adapter, const Matrix& rows, bool is_forward, Matrix narrow) {
  if (!adapter.a || !adapter.b || pass.layer().expert_count() == 0) return {};
  const Stack& first = is_forward ? *adapter.a : *adapter.b;
  const Stack& second = is_forward ? *adapter.b : *adapter.a;
  if (narrow.data == nullptr) narrow = new_narrow_rows(pass, adapter);
  Request request = pass.row_product(first.first().extent(is_forward ? 2 : 1), adapter.rank());
  request.problem.left = rows;
  request.problem.right = operand_of(pass, first, is_forward);
  request.problem.out = narrow;
  pass.multiply(request);
  if (adapter.scale != 1) scale_rows(pass, adapter, narrow, narrow, adapter.scale, nullptr);
  return {adapter.rank(), narrow, operand_of(pass, second, is_forward)};
}

Matrix kept_in_preactivations(const LayerRequest& layer, const Projection& projection) {
  return layer.pre.moved(layer.dtype(), 0, layer.kept_column(&projection));
}

}  // namespace

LowRank forward_term(Pass& pass, const Projection& projection, const Matrix& rows) {
  return term_of(pass, projection.adapter, rows, true, kept_in_preactivations(pass.layer(), projection));
}

LowRank backward_term(Pass& pass, const Projection& projection, const Matrix& grad) {
  return term_of(pass, projection.adapter, grad, false, {});
}

Matrix kept_rows(const Pass& pass, const Projection& projection, const float* row_weights) {
  const Matrix kept = kept_in_preactivations(pass.layer(), projection);
  if (row_weights == nullptr) return kept;
  const Matrix weighted = new_narrow_rows(pass, projection.adapter);
  scale_rows(pass, projection.adapter, kept, weighted, 1, row_weights);
  return weighted;
}

}  // namespace raggedmm::layer
