#include "layer/pass.hpp"

#include "core/failure.hpp"

namespace raggedmm::layer {
namespace {

QuantizeStep with_global_scale(QuantizeStep step, const Matrix& calibrated) {
  step.is_global_scale_given = calibrated.data != nullptr;
  if (step.is_global_scale_given) step.result.scales.global = calibrated;
  return step;
}

}  // namespace

Pass::Pass(const LayerRequest& layer, Executor& executor, int32_t parts)
    : layer_(layer),
      executor_(executor),
      parts_(parts),
      sizes_(layer.products.problem.sizes),
      routing_(layer.routing),
      pre_(layer.pre) {
  if (layer.pre_codes.codes.data != nullptr && !layer.gradients)
    pre_ = executor.new_matrix(layer.rows(), layer.pre_width(), layer.dtype());
  if (layer.products.sizes_by_value) sizes_ = executor.on_device(sizes_, layer.expert_count());
  if (routing_.slab_tokens > 0) routing_.ids.data = const_cast<void*>(sizes_.data);
}

void Pass::route(const GatherStep& gather) {
  const int32_t rows = layer_.rows();
  // With fewer rows than experts, the products look through the rows instead: an expert's first row stands
  // for its group, and its other rows for empty ones. A weight gradient must see every expert.
  const bool is_sparse = layer_.products.on_gpu && !layer_.is_sorted && !layer_.gradients && rows > 0 &&
                         rows < layer_.expert_count();
  routing_.row_of_pair = executor_.new_array<int32_t>(layer_.pairs());
  if (facts_.token) routing_.token_of_row = executor_.new_array<int32_t>(rows);
  if (facts_.expert || is_sparse) routing_.expert_of_row = executor_.new_array<int32_t>(rows);
  if (facts_.weight) routing_.weight_of_row = executor_.new_array<float>(rows);
  if (is_sparse) routing_.end_of_row = executor_.new_array<int32_t>(rows);
  is_routed_ = true;

  SortStep sort{.gather = gather, .weights = layer_.router_weights};
  sort.gather.routing = routing_;
  if (layer_.is_sorted) {
    const Shape shape{Split::kRows, layer_.expert_count(), rows, 1, 0};
    const Problem groups{.shape = shape, .sizes = sizes_, .input_dtype = layer_.dtype()};
    used_rows_.count = executor_.new_array<int32_t>(1);
    executor_.add(LabelStep{routing_, groups, layer_.router_weights, used_rows_});
    executor_.add(sort.gather);
    return;
  }
  sort.ends = executor_.new_array<int32_t>(layer_.expert_count());
  executor_.add(sort);
  sizes_ = {.data = sort.ends, .stride = 1, .cumulative = true};
  if (sort.ends != nullptr) used_rows_.count = sort.ends + layer_.expert_count() - 1;
  if (is_sparse)
    sizes_ = {.data = routing_.end_of_row, .stride = 1, .cumulative = true, .groups = routing_.expert_of_row};
}

void Pass::skip_sort() {
  sizes_ = {.data = routing_.ids.data,
            .stride = routing_.ids.slot_stride,
            .is_int64 = routing_.ids.dtype == DType::kInt64,
            .mapped_ids = routing_.mapped_ids,
            .groups = routing_.expert_map,
            .are_ids = true};
  is_routed_ = true;
}

const Routing& Pass::routing() {
  if (!is_routed_) route({.dtype = layer_.dtype()});
  return routing_;
}

Matrix Pass::scratch() {
  if (scratch_.data == nullptr)
    scratch_ = executor_.new_matrix(layer_.rows(), layer_.hidden, layer_.dtype(), parts_);
  return scratch_;
}

Matrix Pass::scratch(int32_t part) {
  const Matrix all = scratch();
  return Matrix{all.data, 0, all.row_stride, 1}.moved(layer_.dtype(), int64_t{part} * layer_.rows(), 0);
}

Matrix Pass::gather(const Matrix& tokens, const PairValues& scale, const Matrix& rows, int32_t columns) {
  const GatherStep step{routing_, tokens, rows, scale, layer_.dtype(), columns};
  if (is_routed_) {
    executor_.add(step);
  } else {
    route(step);
  }
  return rows;
}

Matrix Pass::rows_of(const Matrix& tokens, const PairValues& scale) {
  const bool is_readable = !layer_.products.on_gpu || tokens.has_aligned_rows(layer_.dtype());
  if (layer_.is_sorted && scale.data == nullptr && is_readable) return tokens;
  return gather(tokens, scale, scratch(0), layer_.hidden);
}

// A token is quantized once, and its codes are written to each of its rows.
QuantizedMatrix Pass::quantize(const Matrix& values, int32_t columns, bool are_tokens, const Matrix& memory,
                               const Matrix& global_scale) {
  const QuantizeStep step{
      .extents = {.columns = columns},
      .values = values,
      .result = executor_.new_quantized(layer_.rows(), columns, layer_.activation_format, memory)};
  return add(with_global_scale(step, global_scale), are_tokens);
}

QuantizedMatrix Pass::add(QuantizeStep step, bool are_tokens) {
  step.extents.rows = are_tokens ? layer_.tokens : layer_.rows();
  step.dtype = layer_.dtype();
  step.rounding = layer_.recipe.rounding;
  if (are_tokens && !layer_.is_sorted) {
    step.routing = routing();
  } else {
    // Rows of no expert may hold anything, which must not reach a scale that all share.
    if (has_tensor_scale(step.format())) routing();
    step.counts.data = used_rows_.count;
    step.leaves_blanks = step.counts.data != nullptr;
  }
  if (layer_.rows() > 0) executor_.add(step);
  return step.result;
}

QuantizedMatrix Pass::gather_codes() {
  const Format format = layer_.activation_format;
  const QuantizedMatrix tokens{layer_.x, layer_.x_scales};
  if (layer_.is_sorted && tokens.codes.has_aligned_rows(DType::kUInt8)) return tokens;
  QuantizedMatrix rows = executor_.new_quantized(layer_.rows(), layer_.hidden, format);
  rows.scales.global = tokens.scales.global;
  if (has_one_scale(format)) rows.scales = tokens.scales;
  const int32_t scales = has_one_scale(format) ? 0 : blocks_in(layer_.hidden, block_columns(format));
  executor_.add(
      GatherCodesStep{routing(),
                      {{tokens.codes, rows.codes, code_bytes(format, layer_.hidden)},
                       {tokens.scales.blocks, rows.scales.blocks, scales, size_of(scale_dtype(format))}}});
  return rows;
}

QuantizedMatrix Pass::tokens() {
  const Format format = layer_.activation_format;
  const Extents extents{1, layer_.tokens, layer_.hidden};
  QuantizedMatrix tokens{layer_.x, layer_.x_scales};
  if (format != layer_.x_scales.format) {
    const QuantizeStep step =
        with_global_scale({.extents = extents,
                           .values = layer_.x,
                           .dtype = layer_.dtype(),
                           .result = executor_.new_quantized(layer_.tokens, layer_.hidden, format),
                           .rounding = layer_.recipe.rounding,
                           .routing = routing(),
                           .keeps_tokens = true},
                          layer_.x_global_scale);
    executor_.add(step);
    tokens = step.result;
  }
  if (!has_byte_scales(format)) return tokens;
  return {executor_.expand(tokens, extents), {.global = tokens.scales.global}};
}

QuantizedMatrix Pass::input_rows() {
  if (layer_.x_scales.format != Format::kNone) return gather_codes();
  const PairValues scale = layer_.input_scale();
  if (layer_.activation_format == Format::kNone) return {rows_of(layer_.x, scale)};
  const bool is_scaled = scale.data != nullptr;
  return quantize(is_scaled ? rows_of(layer_.x, scale) : layer_.x, layer_.hidden, !is_scaled, {},
                  layer_.x_global_scale);
}

QuantizedMatrix Pass::activation_rows(const Matrix& activations) {
  if (layer_.activation_format == Format::kNone) return {activations};
  return quantize(activations, layer_.features, false, {}, layer_.activations_global_scale);
}

QuantizedMatrix Pass::activation_rows(const Halves& pre) {
  routing();
  return add({.extents = {.columns = layer_.features},
              .result = executor_.new_quantized(layer_.rows(), layer_.features, layer_.activation_format),
              .pre = pre,
              .activation = layer_.activation},
             false);
}

Matrix Pass::column_of(const PairValues& scale) {
  return gather({}, scale, executor_.new_matrix(layer_.rows(), 1, layer_.dtype()), 1);
}

void Pass::combine(const Matrix& tokens, const PairValues& scale, const Addend& shared_output,
                   const Addend& addend) {
  const bool follows_a_product = is_routed_ && executor_.follows_rows();
  executor_.add(CombineStep{routing(),
                            scratch(),
                            tokens,
                            scale,
                            layer_.dtype(),
                            layer_.hidden,
                            parts_,
                            follows_a_product,
                            {shared_output, addend}});
}

Preactivations Pass::arrange(const Matrix& whole, int32_t up_column) const {
  if (!layer_.activation.is_gated()) return {whole, {}, {whole, {}}};
  if (layer_.order == RAGGEDMM_INTERLEAVED) {
    Halves halves{whole, whole.moved(layer_.dtype(), 0, 1)};
    halves.gate.column_stride = halves.up.column_stride = 2;
    return {whole, {}, halves};
  }
  const Matrix second = whole.moved(layer_.dtype(), 0, up_column);
  return {whole, second, layer_.order == RAGGEDMM_UP_FIRST ? Halves{second, whole} : Halves{whole, second}};
}

Preactivations Pass::given_preactivations() const { return arrange(pre_, layer_.features); }

void Pass::quantize_preactivations() {
  if (layer_.pre_codes.codes.data != nullptr)
    add({.extents = {.columns = static_cast<int32_t>(layer_.pre_width())},
         .values = pre_,
         .result = layer_.pre_codes},
        false);
}

void Pass::expand_preactivations() {
  if (layer_.pre_codes.codes.data == nullptr) return;
  routing();
  pre_ = executor_.expand(layer_.pre_codes, {1, layer_.rows(), static_cast<int32_t>(layer_.pre_width())},
                          used_rows_);
}

Preactivations Pass::new_preactivations(const Matrix& memory) {
  return arrange(memory.data != nullptr
                     ? memory
                     : executor_.new_matrix(layer_.rows(), layer_.aligned_pre_width(), layer_.dtype()),
                 layer_.aligned_up_column());
}

ActivationStep Pass::activation_step(const Halves& pre) const {
  return {layer_.activation, layer_.dtype(), layer_.rows(), layer_.features, pre};
}

void Pass::activate(ActivationStep step) {
  routing();
  step.used_rows = used_rows_;
  if (layer_.expert_count() > 0) executor_.add(step);
}

Request Pass::row_product(int32_t depth, int32_t columns) const {
  Request request = layer_.products;
  request.sizes_by_value = false;
  request.out_rounding = layer_.recipe.rounding;
  request.problem.sizes = {};
  request.problem.shape.depth = depth;
  request.problem.shape.columns = columns;
  request.problem.leaves_blanks = true;
  return request;
}

GroupSizes Pass::sizes() {
  if (!layer_.is_sorted) routing();
  return sizes_;
}

void Pass::multiply(Request request, const Stack* weights) {
  if (request.problem.sizes.data == nullptr) request.problem.sizes = sizes();
  request.used_rows = used_rows_;
  // A global scale is read before the rows are.
  request.starts_early = !layer_.gradients && request.low_rank.rank == 0 && executor_.follows_rows() &&
                         request.scales.left.global.data == nullptr;
  const Unreadable found = executor_.multiply(request);
  if (!found.left && !found.right) return;
  if (weights == nullptr || !found.right || found.left)
    fail(RAGGEDMM_INVALID_ARGUMENT, "the layer's rows are too long, expected under 2^39 bytes");
  const auto& down = layer_.experts.down.weights;
  executor_.ask_for_copy(down && weights == &*down ? 1 : 0, (*weights)[*found.right],
                         request.problem.right_format != Format::kNone
                             ? kDenseCodes
                             : "in a dimension that is the same for every expert");
}

Matrix bias_matrix(const Projection& projection, int32_t first, Problem& problem) {
  if (!projection.bias) return {};
  const Argument& bias = *projection.bias;
  problem.bias_dtype = bias.dtype();
  return Matrix{bias.data(), bias.stride(0), 0, bias.stride(1)}.moved(bias.dtype(), 0, first);
}

}  // namespace raggedmm::layer
