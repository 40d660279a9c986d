#include "backends/executor.hpp"

#include <algorithm>

#include "backends/cpu/cpu.hpp"
#include "backends/gpu/gpu.hpp"
#include "core/failure.hpp"
#include "plan/expansion.hpp"
#include "plan/launch_header.hpp"
#include "plan/operands.hpp"
#include "plan/streaming.hpp"
#include "plan/target.hpp"
#include "plan/variant_choice.hpp"

namespace raggedmm {
namespace {

constexpr size_t kAlignment = RAGGEDMM_WORKSPACE_ALIGNMENT;

}  // namespace

// Without a workspace, buffers still get addresses, as null stands for one that is not wanted.
Executor::Executor(const Workspace& workspace)
    : memory_(workspace),
      first_address_(
          std::max(round_up(reinterpret_cast<uintptr_t>(workspace.data()), kAlignment), kAlignment)) {}

void Executor::run_beside(const raggedmm_tensor& tensor, void* stream) {
  on_gpu_ = is_on_gpu(tensor);
  stream_ = {tensor.device, stream};
}

void Executor::run_beside(Request& request, void* stream) {
  on_gpu_ = request.on_gpu;
  stream_ = {request.device, stream, request.tuning.max_sms};
  if (on_gpu_) plan::set_target(request, gpu::target_of(request.device));
}

void* Executor::allocate(double bytes) {
  constexpr double kMaxBytes = 0x1p48;
  if (bytes == 0) return nullptr;
  RAGGEDMM_REQUIRE(bytes <= kMaxBytes, "the call needs a buffer of %.0f bytes, expected at most 2^48", bytes);
  const size_t offset = round_up(used_bytes_, kAlignment);
  used_bytes_ = offset + static_cast<size_t>(bytes);
  return reinterpret_cast<void*>(first_address_ + offset);  // NOLINT(performance-no-int-to-ptr)
}

Matrix Executor::new_matrix(int64_t rows, int64_t columns, DType dtype, int32_t parts) {
  const auto pitch = round_up<int64_t>(columns, kTmaAlignment / size_of(dtype));
  void* data = allocate(static_cast<double>(rows * pitch) * parts * size_of(dtype));
  return {data, parts > 1 ? rows * pitch : 0, pitch, 1};
}

QuantizedMatrix Executor::new_quantized(int32_t rows, int32_t columns, Format format, const Matrix& memory) {
  Matrix blocks = new_matrix(blocks_in(rows, block_rows(format)), blocks_in(columns, block_columns(format)),
                             scale_dtype(format));
  if (block_rows(format) == 0) blocks.row_stride = 0;
  if (block_columns(format) == 0) blocks.column_stride = 0;
  const int64_t bytes = code_bytes(format, columns);
  return {
      memory.data != nullptr ? Matrix{memory.data, 0, round_up<int64_t>(bytes, kTmaAlignment), 1}
                             : new_matrix(rows, bytes, DType::kUInt8),
      {.format = format, .blocks = blocks, .global = {new_array<float>(has_global_scale(format) ? 1 : 0)}}};
}

GroupSizes Executor::on_device(GroupSizes sizes, int32_t groups) {
  if (!on_gpu_ || groups == 0) return sizes;
  const int64_t bytes =
      ((groups - 1) * sizes.stride + 1) * size_of(sizes.is_int64 ? DType::kInt64 : DType::kInt32);
  sizes.data = load({static_cast<const std::byte*>(sizes.data), static_cast<size_t>(bytes)});
  return sizes;
}

void* Executor::load(std::span<const std::byte> bytes) {
  void* copy = allocate(static_cast<double>(bytes.size()));
  add(LoadStep{bytes, copy});
  return copy;
}

void Executor::add(CastStep step) {
  constexpr int64_t kMaxSquares = 1 << 30;
  RAGGEDMM_REQUIRE(step.squares() <= kMaxSquares, "the values fill %.0f blocks, expected at most 2^30",
                   static_cast<double>(step.squares()));
  for (Matrix* matrix : {&step.values, &step.source_scales}) {
    if (on_gpu_ && matrix->list != nullptr)
      matrix->list =
          static_cast<const ListedMatrix*>(load(std::as_bytes(std::span(matrix->list, step.extents.groups))));
  }
  steps_.emplace_back(step);
}

void Executor::add(QuantizeStep step) {
  if (on_gpu_ && step.finds_tensor_scale() && !step.is_small()) {
    if (stream_.max_sms > 0) step.most_partial_maxima = std::min(step.most_partial_maxima, stream_.max_sms);
    step.tensor_scales = new_array<TensorScale>(step.extents.groups);
    step.partial_maxima = new_array<float>(int64_t{step.extents.groups} * step.partial_maxima_in_group());
  }
  steps_.emplace_back(step);
}

void Executor::add(SortStep step) {
  if (on_gpu_) {
    step.chunk_counts = new_array<int32_t>(step.chunk_count_size());
    step.tile_counters = tile_counters_ = new_array<int32_t>(kTileCounters);
    tile_counters_left_ = kTileCounters;
    if (auto* route = last<RouteStep>(); route != nullptr && step.gather.routing.expert_map == nullptr) {
      route->chunk_counts = step.chunk_counts;
      step.is_counted = true;
    }
  }
  steps_.emplace_back(step);
}

Matrix Executor::expand(const QuantizedMatrix& source, const Extents& extents, UsedRows used_rows) {
  const Matrix values = new_matrix(extents.rows, extents.columns, DType::kBFloat16, extents.groups);
  if (auto* own = last<QuantizeStep>(); own != nullptr && own->result.codes.data == source.codes.data) {
    own->expanded = values;
    return values;
  }
  DequantizeStep step{.extents = extents, .source = source, .values = values, .used_rows = used_rows};
  step.source.scales.global = {};
  add(step);
  return values;
}

// Square blocks lie along both dimensions. But a GPU's FP8 products need codes that are dense along the
// reduction.
Request Executor::with_blocks_along_depth(Request request) {
  Problem& problem = request.problem;
  Matrix& scales = request.scales.right.blocks;
  const auto [split, groups, rows, columns, depth, likely_rows] = problem.shape;
  problem.blocks_lie_across = false;
  if (on_gpu_ && !plan::is_readable(problem, plan::Side::kRight, pipeline::Major::kK)) {
    CastStep step{.extents = {groups, depth, columns},
                  .values = problem.right,
                  .dtype = DType::kE4M3,
                  .source_scales = scales};
    scales = new_matrix(ceil_div(columns, kFp8Block), ceil_div(depth, kFp8Block), DType::kFloat32, groups);
    step.transposed = {new_matrix(columns, depth, DType::kUInt8, groups), request.scales.right};
    problem.right = step.transposed.codes.transposed();
    add(step);
  } else if (scales.list == nullptr) {
    scales = scales.transposed();
  } else {
    const auto list = memory_.arena.new_array<ListedMatrix>(groups);
    std::ranges::transform(std::span(scales.list, groups), list.begin(), [](const ListedMatrix& own) {
      return ListedMatrix{own.data, own.column_stride, own.row_stride};
    });
    scales.list = list.data();
  }
  return request;
}

// NOLINTNEXTLINE(misc-no-recursion): once
Unreadable Executor::multiply(const Request& request) {
  if (request.problem.blocks_lie_across && request.problem.left_format != Format::kNone)
    return multiply(with_blocks_along_depth(request));
  if (!on_gpu_) {
    first_variant_ = "cpu";
    add(ProductStep{request});
    return {};
  }
  if (request.low_rank.rank == 0 || plan::has_variant(request)) return add_gpu_product(request);
  // The small term goes first, so that its own rounding is lost in that of the sum.
  if (const Unreadable found = add_gpu_product(request.low_rank_part()); found.left || found.right)
    return {.left = 0};
  Request rest = request;
  rest.low_rank = {};
  rest.problem.accumulate = true;
  rest.starts_early = false;
  return add_gpu_product(rest);
}

Unreadable Executor::add_gpu_product(const Request& request) {
  ProductStep product{request};
  Request& own = product.request;
  if (tile_counters_left_ > 0) own.tile_counter = tile_counters_ + --tile_counters_left_;
  if (plan::must_expand_left(own)) {
    Problem& problem = own.problem;
    problem.left = expand({problem.left, own.scales.left}, plan::extents_of_left(problem), own.used_rows);
    problem.left_format = Format::kNone;
  }
  const plan::Choice& choice = product.choice = plan::choose(own);
  if (choice.variant < 0) {
    const auto first = [&](const plan::OperandChoice& operand, plan::Side side) {
      return operand.needs_copy ? std::optional(plan::first_unreadable(own.problem, side)) : std::nullopt;
    };
    return {first(choice.left, plan::Side::kLeft), first(choice.right, plan::Side::kRight)};
  }
  if (first_variant_ == nullptr) first_variant_ = kVariants[choice.variant].name;
  product.map_slots = allocate(static_cast<double>(choice.slot_bytes));
  if (choice.header_bytes > 0) add_launch_header(product);
  if (own.problem.shape.has_output() && !joins_previous(product)) add(product);
  return {};
}

bool Executor::joins_previous(const ProductStep& product) {
  auto* previous = last<ProductStep>();
  if (!product.request.is_independent || previous == nullptr || previous->request.is_independent ||
      previous->companion != nullptr) {
    return false;
  }
  ProductStep joined = product;
  if (!plan::share_launch(previous->choice, joined.request, joined.choice)) return false;
  previous->companion = &std::get<ProductStep>(companions_.emplace_back(joined));
  return true;
}

bool Executor::follows_rows() const {
  if (steps_.empty()) return false;
  const Step& step = steps_.back();
  // An empty step launches nothing, and the kernel before it may be the sort.
  if (const auto* own = std::get_if<QuantizeStep>(&step))
    return own->extents.all_rows() > 0 && own->extents.columns > 0;
  if (const auto* own = std::get_if<ActivationStep>(&step)) return own->rows > 0 && own->features > 0;
  return std::holds_alternative<ProductStep>(step);
}

void Executor::add_launch_header(ProductStep& product) {
  auto* destination = new_array<std::byte>(static_cast<int64_t>(product.choice.header_bytes));
  if (memory_.workspace.data() == nullptr) return;  // a plan, or a call that will be refused
  const auto bytes = memory_.arena.new_array<std::byte>(product.choice.header_bytes);
  plan::pack_launch_header(bytes, destination, product.request);
  product.request.starts_early = false;
  add(LoadStep{bytes, destination});
}

void Executor::ask_for_copy(int which, const Argument& tensor, const char* dense) {
  copies_[which] = Copy{tensor, dense};
}

raggedmm_plan Executor::plan() const {
  return {.workspace_bytes = workspace_bytes(),
          .variant = copies_[0] || copies_[1] ? nullptr : first_variant_,
          .copy_a = copies_[0] ? 1 : 0,
          .copy_b = copies_[1] ? 1 : 0};
}

void Executor::run() const {
  for (const std::optional<Copy>& copy : copies_) {
    if (!copy) continue;
    fail(RAGGEDMM_UNSUPPORTED_LAYOUT,
         "%s has address %p and strides %s, expected a 16-byte aligned address, a stride of 1 %s, and other "
         "strides that are positive multiples of 16 bytes",
         copy->tensor.name().data(), copy->tensor->data, copy->tensor.strides_text().data(), copy->dense);
  }
  memory_.workspace.require(workspace_bytes(), slack_ == 0 ? kAlignment : 1);
  (on_gpu_ ? gpu::run : cpu::run)(steps_, stream_);
}

}  // namespace raggedmm
