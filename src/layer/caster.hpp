// Gives a backward pass its operands, in the forms that its products take.
#pragma once

#include "core/casts.hpp"
#include "layer/pass.hpp"

namespace raggedmm::layer {

// Which are wanted. All but the first need a recipe.
struct Forms {
  bool values = false;
  bool rows = false;     // in blocks along each row, for an input gradient
  bool columns = false;  // transposed, in blocks of each expert's rows, for a weight gradient

  [[nodiscard]] bool has_any() const { return values || rows || columns; }
  Forms operator|(const Forms& other) const {
    return {values || other.values, rows || other.rows, columns || other.columns};
  }
};

// A matrix with a row for each pair.
struct Operand {
  Matrix values;
  QuantizedMatrix rows, columns;

  [[nodiscard]] bool is_transposed() const { return columns.scales.format != Format::kNone; }
};

// What an ActivationStep gives, or what is wanted of it.
template <class Each>
struct Differentiated {
  Each gate_up, up;  // the gradient of what each of those tensors gives
  Each activations;
};

class Caster {
 public:
  explicit Caster(Pass& pass) : pass_(pass), layer_(pass.layer()), executor_(pass.executor()) {}

  // The rows of the output's gradient, or those of x. Each takes the last one's memory.
  Operand of_gradient(const Matrix& tokens, Forms forms);
  Operand of_input(Forms forms);

  // Runs a step that has no pre-activations yet. Its `activations`, and `grad_pre`, have data if the caller
  // has memory for those values.
  Differentiated<Operand> differentiate(ActivationStep step, const Matrix& grad_pre,
                                        const Differentiated<Forms>& forms);

  // The groups among the transposed forms' columns.
  const RowBlocks& blocks();
  [[nodiscard]] GroupSizes padded_sizes() const {
    return {.data = padded_ends_, .stride = 1, .cumulative = true};
  }

 private:
  Operand of_tokens(const Matrix& tokens, const PairValues& scale, Forms forms, Format of_columns);
  Operand of_rows(const Matrix& values, int32_t width, Forms forms, Format of_columns);
  QuantizedMatrix new_columns(int32_t width, Format format, const Matrix& memory = {});
  void transpose(const Matrix& values, int32_t width, const int32_t* source_rows, const QuantizedMatrix& to);
  [[nodiscard]] bool fuses(const ActivationStep& step) const;
  Differentiated<Operand> differentiate_and_cast(const ActivationStep& step, const Matrix& grad_pre,
                                                 const Differentiated<Forms>& forms);

  Pass& pass_;
  const LayerRequest& layer_;
  Executor& executor_;
  RowBlocks blocks_;
  int32_t* padded_ends_ = nullptr;
  Matrix token_columns_;
};

}  // namespace raggedmm::layer
