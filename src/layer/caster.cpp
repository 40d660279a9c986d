#include "layer/caster.hpp"

#include <algorithm>

#include "core/failure.hpp"

namespace raggedmm::layer {
namespace {

// Every `step`-th line of a transposed form in fp8_1x128, from `first` on.
QuantizedMatrix lines_of(QuantizedMatrix all, int32_t first, int32_t step) {
  all.codes = all.codes.moved(DType::kUInt8, first, 0);
  all.scales.blocks = all.scales.blocks.moved(DType::kFloat32, first, 0);
  all.codes.row_stride *= step;
  all.scales.blocks.row_stride *= step;
  return all;
}

// From a block's first column on.
QuantizedMatrix columns_of(QuantizedMatrix all, int32_t first) {
  all.codes = all.codes.moved(DType::kUInt8, 0, first);
  all.scales.blocks = all.scales.blocks.moved(DType::kFloat32, 0, first / kFp8Block);
  return all;
}

}  // namespace

const RowBlocks& Caster::blocks() {
  const int32_t experts = layer_.expert_count();
  if (padded_ends_ != nullptr || experts == 0) return blocks_;
  const int64_t count = RowBlocks::most(layer_.rows(), std::min(experts, layer_.rows()));
  RAGGEDMM_REQUIRE(count * kFp8Block <= kMaxExtent,
                   "%d experts have %d rows, expected under 2^31 once they are padded", experts,
                   layer_.rows());
  const Problem groups{.shape = {Split::kRows, experts, layer_.rows()}, .sizes = pass_.sizes()};
  blocks_ = {executor_.new_array<RowBlock>(count), static_cast<int32_t>(count)};
  padded_ends_ = executor_.new_array<int32_t>(experts);
  executor_.add(BlockRowsStep{groups, blocks_, padded_ends_});
  return blocks_;
}

// What a product reads together lies side by side: the FP32 scales of a block, or the MX ones of a line.
QuantizedMatrix Caster::new_columns(int32_t width, Format format, const Matrix& memory) {
  if (has_byte_scales(format)) return executor_.new_quantized(width, blocks().padded_rows(), format, memory);
  const Matrix scales =
      executor_.new_matrix(blocks().count, blocks_in(width, block_rows(format)), DType::kFloat32);
  return {
      memory.data != nullptr ? memory : executor_.new_matrix(width, blocks().padded_rows(), DType::kUInt8),
      {.format = format, .blocks = scales.transposed()}};
}

void Caster::transpose(const Matrix& values, int32_t width, const int32_t* source_rows,
                       const QuantizedMatrix& to) {
  if (blocks().count == 0) return;
  executor_.add(CastStep{.extents = {1, layer_.rows(), width},
                         .values = values,
                         .rounding = layer_.recipe.rounding,
                         .blocks = blocks(),
                         .source_rows = source_rows,
                         .leaves_blanks = true,
                         .transposed = to});
}

Operand Caster::of_gradient(const Matrix& tokens, Forms forms) {
  return of_tokens(tokens, {}, forms, layer_.recipe.rows);
}

Operand Caster::of_input(Forms forms) {
  return of_tokens(layer_.x, layer_.input_scale(), forms, layer_.recipe.weights);
}

// Codes come from the tokens themselves, which are fewer than their rows, unless those are scaled.
Operand Caster::of_tokens(const Matrix& tokens, const PairValues& scale, Forms forms, Format of_columns) {
  const bool is_scaled = scale.data != nullptr;
  Operand operand;
  if (forms.values || (is_scaled && forms.has_any())) operand.values = pass_.rows_of(tokens, scale);
  const Matrix& source = is_scaled ? operand.values : tokens;
  if (forms.columns) {
    operand.columns = new_columns(layer_.hidden, of_columns, token_columns_);
    token_columns_ = operand.columns.codes;
    transpose(source, layer_.hidden, is_scaled || layer_.is_sorted ? nullptr : pass_.routing().token_of_row,
              operand.columns);
  }
  if (forms.rows) {
    const bool has_scratch = operand.values.data == nullptr && !layer_.is_sorted;
    operand.rows =
        pass_.quantize(source, layer_.hidden, !is_scaled, has_scratch ? pass_.scratch(0) : Matrix{});
  }
  return operand;
}

Operand Caster::of_rows(const Matrix& values, int32_t width, Forms forms, Format of_columns) {
  Operand operand{values};
  if (forms.rows) operand.rows = pass_.quantize(values, width, false);
  if (forms.columns) transpose(values, width, nullptr, operand.columns = new_columns(width, of_columns));
  return operand;
}

// The fused kernel writes only block FP8.
bool Caster::fuses(const ActivationStep& step) const {
  const bool is_readable = layer_.recipe.keeps_codes || layer_.pre.has_aligned_rows(layer_.dtype());
  return layer_.products.on_gpu && !layer_.recipe.is_mx() && layer_.fuse_activation != RAGGEDMM_DO_NOT_FUSE &&
         step.features % kOctet == 0 && is_readable;
}

Differentiated<Operand> Caster::differentiate(ActivationStep step, const Matrix& grad_pre,
                                              const Differentiated<Forms>& forms) {
  const bool is_fused = fuses(step);
  if (step.activations.data == nullptr && (is_fused ? forms.activations.values : forms.activations.has_any()))
    step.activations = executor_.new_matrix(layer_.rows(), layer_.features, layer_.dtype());
  if (is_fused) return differentiate_and_cast(step, grad_pre, forms);

  const bool wants_pre = grad_pre.data != nullptr || (forms.gate_up | forms.up).has_any();
  const Preactivations values = wants_pre ? pass_.new_preactivations(grad_pre) : Preactivations{};
  pass_.expand_preactivations();
  step.pre = pass_.given_preactivations().halves;
  step.grad_pre = values.halves;
  pass_.activate(step);
  return {of_rows(values.gate_up, layer_.first_width(), forms.gate_up, layer_.recipe.rows),
          of_rows(values.up, layer_.features, forms.up, layer_.recipe.rows),
          of_rows(step.activations, layer_.features, forms.activations, layer_.recipe.weights)};
}

Differentiated<Operand> Caster::differentiate_and_cast(const ActivationStep& step, const Matrix& grad_pre,
                                                       const Differentiated<Forms>& forms) {
  const int32_t features = layer_.features;
  const bool is_interleaved = layer_.order == RAGGEDMM_INTERLEAVED;
  const int32_t gate_column = layer_.order == RAGGEDMM_UP_FIRST ? features : 0;
  const Forms either = forms.gate_up | forms.up;
  // The kernel has 128 features of each half, which must be whole blocks of a row.
  const bool casts_rows =
      either.rows && (!layer_.holds_both_halves() || (!is_interleaved && features % kFp8Block == 0));
  const bool keeps_values = grad_pre.data != nullptr || either.values || (either.rows && !casts_rows);
  const Preactivations values = keeps_values ? pass_.new_preactivations(grad_pre) : Preactivations{};
  Differentiated<Operand> found{{values.gate_up}, {values.up}, {step.activations}};
  const auto allocate = [&](Operand& operand, int32_t width, Forms own) {
    if (casts_rows) operand.rows = executor_.new_quantized(layer_.rows(), width, layer_.recipe.rows);
    if (own.columns) operand.columns = new_columns(width, layer_.recipe.rows);
  };
  allocate(found.gate_up, layer_.first_width(), forms.gate_up);
  if (layer_.has_two_tensors()) allocate(found.up, features, forms.up);
  if (forms.activations.columns) found.activations.columns = new_columns(features, layer_.recipe.weights);

  GradientCastStep fused{.step = step,
                         .pre = layer_.recipe.keeps_codes ? layer_.pre_codes : QuantizedMatrix{layer_.pre},
                         .grad_pre = values.gate_up,
                         .first_columns = {gate_column, is_interleaved ? kOctet : features - gate_column},
                         .column_step = is_interleaved ? 2 : 1,
                         .rounding = layer_.recipe.rounding,
                         .blocks = blocks(),
                         .grad_rows = {found.gate_up.rows, found.up.rows},
                         .grad_columns = {found.gate_up.columns, found.up.columns},
                         .activation_columns = found.activations.columns};
  for (int half = 0; half < 2 && layer_.holds_both_halves(); ++half) {
    const int32_t first = is_interleaved ? half : fused.first_columns[half];
    fused.grad_rows[half] = columns_of(found.gate_up.rows, first);
    fused.grad_columns[half] = lines_of(found.gate_up.columns, first, fused.column_step);
  }
  executor_.add(fused);
  if (either.rows && !casts_rows)
    found.gate_up.rows = pass_.quantize(values.gate_up, layer_.first_width(), false);
  return found;
}

}  // namespace raggedmm::layer
