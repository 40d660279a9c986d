#include "layer/chain.hpp"

#include <algorithm>
#include <span>

#include "cpu/grouped_mm.hpp"
#include "runtime/choice.hpp"
#include "runtime/expansion.hpp"
#include "runtime/operands.hpp"
#include "runtime/variant_choice.hpp"

namespace raggedmm::layer {
namespace {

constexpr size_t kAlignment = RAGGEDMM_WORKSPACE_ALIGNMENT;

// A variant is forced on those products that it suits.
void drop_unsuitable_variant(Request& request) {
  const char*& name = request.tuning.variant;
  if (name == nullptr) return;
  RAGGEDMM_REQUIRE(runtime::find_variant(name) != nullptr,
                   "tuning.variant is '%.64s', expected the name of a variant", name);
  if (!runtime::is_served_by(request, name)) name = nullptr;
}

}  // namespace

// The workspace has room to be aligned here, because allocators for the CPU align less.
Chain::Chain(bool on_gpu, const runtime::Stream& stream, void* workspace)
    : on_gpu_(on_gpu),
      runs_(true),
      stream_(stream),
      next_address_(round_up<uintptr_t>(reinterpret_cast<uintptr_t>(workspace), kAlignment)) {}

void* Chain::allocate(double bytes) {
  constexpr double kMaxBytes = 0x1p48;
  if (bytes == 0) return nullptr;
  RAGGEDMM_REQUIRE(bytes <= kMaxBytes, "the call needs a buffer of %.0f bytes, expected at most 2^48", bytes);
  const auto size = round_up<size_t>(static_cast<size_t>(bytes), kAlignment);
  plan_.workspace_bytes = std::max(plan_.workspace_bytes, kAlignment) + size;
  next_address_ += size;
  return reinterpret_cast<void*>(next_address_ - size);  // NOLINT(performance-no-int-to-ptr)
}

Matrix Chain::new_matrix(int64_t rows, int64_t columns, DType dtype, int32_t parts) {
  const auto pitch = round_up<int64_t>(columns, kTmaAlignment / size_of(dtype));
  void* data = allocate(static_cast<double>(rows * pitch) * parts * size_of(dtype));
  return {data, parts > 1 ? rows * pitch : 0, pitch, 1};
}

QuantizedMatrix Chain::new_quantized(int32_t rows, int32_t columns, Format format) {
  const int32_t block_rows = format == Format::kFp8Tensor ? 1 : rows;
  Matrix blocks = new_matrix(block_rows, blocks_in(columns, block_columns(format)), scale_dtype(format));
  if (format == Format::kFp8Tensor) blocks.row_stride = 0;
  if (block_columns(format) == 0) blocks.column_stride = 0;
  return {
      new_matrix(rows, code_bytes(format, columns), DType::kUInt8),
      {.format = format, .blocks = blocks, .global = {new_array<float>(format == Format::kNvFp4 ? 1 : 0)}}};
}

void Chain::quantize(QuantizeStep step) {
  if (on_gpu_ && step.finds_tensor_scale()) {
    if (stream_.max_sms > 0) step.most_partial_maxima = std::min(step.most_partial_maxima, stream_.max_sms);
    step.tensor_scales = new_array<TensorScale>(step.extents.groups);
    step.partial_maxima = new_array<float>(int64_t{step.extents.groups} * step.partial_maxima_in_group());
  }
  run(step);
}

void Chain::sort(SortStep step) {
  if (on_gpu_) {
    step.chunk_counts = new_array<int32_t>(step.chunk_count_size());
    step.tile_counters = tile_counters_ = new_array<int32_t>(kTileCounters);
    tile_counters_left_ = kTileCounters;
  }
  run(step);
}

void Chain::multiply(Request request, const Stack* weights, bool is_second_projection) {
  if (!on_gpu_) {
    plan_.first_variant = "cpu";
    if (runs_) cpu::grouped_mm(request.problem, request.scales);
    return;
  }
  if (tile_counters_left_ > 0) request.tile_counter = tile_counters_ + --tile_counters_left_;
  if (runtime::must_expand_left(request))
    run(runtime::expand_left(
        request, new_matrix(request.problem.shape.rows, request.problem.shape.depth, DType::kBFloat16)));
  drop_unsuitable_variant(request);
  const runtime::Choice choice = runtime::choose(request);
  if (choice.variant < 0) {
    RAGGEDMM_REQUIRE(weights != nullptr && !choice.left.needs_copy,
                     "the layer's rows are too long, expected under 2^39 bytes");
    (is_second_projection ? plan_.second_projection : plan_.first_projection) =
        ChainPlan::Unreadable{weights, runtime::first_unreadable(request.problem, runtime::Side::kRight),
                              request.problem.right_format != Format::kNone};
    return;
  }
  if (plan_.first_variant == nullptr) plan_.first_variant = runtime::kVariants[choice.variant].name;
  void* workspace = allocate(static_cast<double>(choice.workspace_bytes()));
  if (runs_) runtime::enqueue_grouped_mm(request, choice, workspace, stream_.handle);
}

GroupSizes Chain::on_device(GroupSizes sizes, int32_t groups) {
  if (!on_gpu_ || groups == 0) return sizes;
  const int64_t bytes =
      ((groups - 1) * sizes.stride + 1) * size_of(sizes.is_int64 ? DType::kInt64 : DType::kInt32);
  void* copy = new_array<std::byte>(bytes);
  if (runs_)
    runtime::enqueue_value({static_cast<const std::byte*>(sizes.data), static_cast<size_t>(bytes)}, copy,
                           stream_);
  sizes.data = copy;
  return sizes;
}

void require_runnable(const ChainPlan& plan, const Workspace& workspace) {
  for (const auto& [weights, index, is_quantized] : {plan.first_projection, plan.second_projection}) {
    if (weights == nullptr) continue;
    const Argument tensor = (*weights)[index];
    if (is_quantized) runtime::refuse_quantized_layout(tensor);
    fail(RAGGEDMM_UNSUPPORTED_LAYOUT,
         "%s has address %p and strides %s, expected a 16-byte aligned address, matrices that are all "
         "row-major or all column-major, and other strides that are positive multiples of 16 bytes",
         tensor.name().data(), tensor->data, tensor.strides_text().data());
  }
  workspace.require(plan.workspace_bytes, 1);
}

raggedmm_plan public_plan(const ChainPlan& plan) {
  const bool copies_first = plan.first_projection.weights != nullptr;
  const bool copies_second = plan.second_projection.weights != nullptr;
  return {.workspace_bytes = plan.workspace_bytes,
          .variant = copies_first || copies_second ? nullptr : plan.first_variant,
          .copy_a = copies_first ? 1 : 0,
          .copy_b = copies_second ? 1 : 0};
}

}  // namespace raggedmm::layer
