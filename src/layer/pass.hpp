// What the layer's two passes share: the way from tokens to sorted rows and back, and products over those
// rows.
#pragma once

#include <cstdint>

#include "backends/executor.hpp"
#include "validate/layer.hpp"

namespace raggedmm::layer {

void backward(const LayerRequest& layer, const Gradients& gradients, Executor& executor);

// Pre-activations or their gradients: a row for each pair, in the order of the weights' rows.
struct Preactivations {
  Matrix gate_up, up;  // what each of those two tensors gives
  Halves halves;
};

// What later steps will want to know about each row.
struct RowFacts {
  bool token = false;
  bool expert = false;
  bool weight = false;
};

class Pass {
 public:
  // `parts` is how many [pairs, H] matrices the scratch space holds.
  Pass(const LayerRequest& layer, Executor& executor, int32_t parts);

  [[nodiscard]] const LayerRequest& layer() const { return layer_; }
  [[nodiscard]] Executor& executor() const { return executor_; }
  [[nodiscard]] UsedRows used_rows() const { return used_rows_; }
  [[nodiscard]] Arena& arena() const { return executor_.memory().arena; }

  // Before the routing is first used, which is when it is found.
  void ask_for(RowFacts facts) { facts_ = facts; }
  void skip_sort();  // for one token, whose pairs may as well be their own rows
  const Routing& routing();
  Matrix scratch();  // all parts, a group stride apart
  Matrix scratch(int32_t part);

  // A token's row for each pair, scaled. It may lie in the scratch space.
  Matrix rows_of(const Matrix& tokens, const PairValues& scale);
  // The same, and the activations, as the layer's products take them: quantized, if it has a format for that.
  QuantizedMatrix input_rows();
  QuantizedMatrix activation_rows(const Matrix& activations);
  QuantizedMatrix activation_rows(const Halves& pre);  // in one kernel, for fp8_1x128 on a GPU
  // Tokens go to the rows of their pairs. The codes lie in `memory`, and take a calibrated `global_scale`, if
  // those have data.
  QuantizedMatrix quantize(const Matrix& values, int32_t columns, bool are_tokens, const Matrix& memory = {},
                           const Matrix& global_scale = {});
  // For a product that gathers them itself: in that format too, or expanded from it.
  QuantizedMatrix tokens();
  // A column with each row's scale.
  Matrix column_of(const PairValues& scale);
  // Of what a product just left in the scratch space.
  void combine(const Matrix& tokens, const PairValues& scale, const Addend& shared_output = {},
               const Addend& addend = {});

  // Those that are kept. If they are kept as codes, these lie in the workspace: a forward pass then calls the
  // first of the next two, and a backward pass that needs them the second.
  [[nodiscard]] Preactivations given_preactivations() const;
  void quantize_preactivations();
  void expand_preactivations();
  // In `memory`, if that has data.
  Preactivations new_preactivations(const Matrix& memory = {});
  [[nodiscard]] ActivationStep activation_step(const Halves& pre) const;
  void activate(ActivationStep step);  // as a kernel of its own

  // [pairs, depth] by [E, depth, columns], with no operands yet. It leaves the rows of skipped pairs alone.
  [[nodiscard]] Request row_product(int32_t depth, int32_t columns) const;
  GroupSizes sizes();
  // Adds a product, with those groups unless it has its own. `weights` is the caller's tensor that `right`
  // came from.
  void multiply(Request request, const Stack* weights = nullptr);

 private:
  [[nodiscard]] Preactivations arrange(const Matrix& whole, int32_t up_column) const;
  QuantizedMatrix add(QuantizeStep step, bool are_tokens);
  QuantizedMatrix gather_codes();
  void route(const GatherStep& gather);
  Matrix gather(const Matrix& tokens, const PairValues& scale, const Matrix& rows, int32_t columns);

  const LayerRequest& layer_;
  Executor& executor_;
  RowFacts facts_;
  int32_t parts_;
  GroupSizes sizes_;
  UsedRows used_rows_;
  Routing routing_;
  bool is_routed_ = false;
  Matrix scratch_, pre_;
};

// A projection's bias from its `first` column on, if it has one. Sets the problem's bias_dtype.
Matrix bias_matrix(const Projection& projection, int32_t first, Problem& problem);

}  // namespace raggedmm::layer
