// The C entry points of the grouped products.
#include <optional>
#include <utility>

#include "api/status.hpp"
#include "core/failure.hpp"
#include "core/request.hpp"
#include "cpu/grouped_mm.hpp"
#include "raggedmm/raggedmm.h"
#include "runtime/backend.hpp"
#include "runtime/choice.hpp"
#include "runtime/expansion.hpp"
#include "runtime/gpu.hpp"
#include "runtime/operands.hpp"

namespace raggedmm {
namespace {

// Whether mat_a, and whether mat_b, must be copied.
std::pair<bool, bool> copies_needed(const Request& request, const runtime::Choice& choice) {
  if (request.transposed) return {choice.right.needs_copy, choice.left.needs_copy};
  return {choice.left.needs_copy, choice.right.needs_copy};
}

// `tensors` is mat_a or mat_b, or their list.
[[noreturn]] void refuse_layout(const Request& request, bool is_a, const char* name,
                                const raggedmm_tensor* tensors) {
  const auto side = is_a == request.transposed ? runtime::Side::kRight : runtime::Side::kLeft;
  const bool is_list = (is_a ? request.problem.left : request.problem.right).list != nullptr;
  const int32_t index = runtime::first_unreadable(request.problem, side);
  const Argument tensor(name, &tensors[index], 2, 3, is_list ? index : -1);
  if (request.problem.right_format != Format::kNone) runtime::refuse_quantized_layout(tensor);
  fail(RAGGEDMM_UNSUPPORTED_LAYOUT,
       "%s has address %p and strides %s, expected a 16-byte aligned address, a stride of 1 in a dimension "
       "that %s, and other strides that are positive multiples of 16 bytes",
       tensor.name().data(), tensor->data, tensor.strides_text().data(),
       is_list ? "is the same for the whole list" : "the groups do not split");
}

[[noreturn]] void refuse_layout(const Request& request, bool is_a, const raggedmm_grouped_mm_args& args) {
  refuse_layout(request, is_a, is_a ? "mat_a" : "mat_b", is_a ? args.mat_a : args.mat_b);
}

[[noreturn]] void refuse_layout(const Request& request, bool is_a,
                                const raggedmm_grouped_mm_list_args& args) {
  refuse_layout(request, is_a, is_a ? "mats_a" : "mats_b", is_a ? args.mats_a : args.mats_b);
}

// A `left` that must be expanded goes at the start of the workspace.
struct Expansion {
  std::optional<DequantizeStep> step;
  size_t bytes = 0;

  Expansion(Request& request, void* workspace) {
    if (!runtime::must_expand_left(request)) return;
    const auto [groups, rows, columns] = runtime::extents_of_left(request.problem);
    step = runtime::expand_left(request, {workspace, groups > 1 ? int64_t{rows} * columns : 0, columns, 1});
    bytes = round_up<size_t>(sizeof(uint16_t) * groups * rows * columns, RAGGEDMM_WORKSPACE_ALIGNMENT);
  }
};

template <class Args>
raggedmm_plan plan_grouped_mm(const Args& args) {
  Request request = validate(args);
  if (!request.on_gpu) return {.variant = "cpu"};
  runtime::set_target(request, runtime::target_of(request.device));
  const Expansion expansion(request, nullptr);
  const runtime::Choice choice = runtime::choose(request);
  const auto [copy_a, copy_b] = copies_needed(request, choice);
  return {.workspace_bytes = expansion.bytes + choice.workspace_bytes(),
          .variant = copy_a || copy_b ? nullptr : runtime::kVariants[choice.variant].name,
          .copy_a = copy_a ? 1 : 0,
          .copy_b = copy_b ? 1 : 0};
}

template <class Args>
void run_grouped_mm(const Args& args) {
  Request request = validate(args);
  if (!request.on_gpu) {
    cpu::grouped_mm(request.problem, request.scales);
    return;
  }
  runtime::set_target(request, runtime::target_of(request.device));
  const Expansion expansion(request, args.workspace);
  request.workspace.require(expansion.bytes, RAGGEDMM_WORKSPACE_ALIGNMENT);
  const runtime::Choice choice = runtime::choose(request);
  const auto [copy_a, copy_b] = copies_needed(request, choice);
  if (copy_a || copy_b) refuse_layout(request, copy_a, args);
  request.workspace.require(expansion.bytes + choice.workspace_bytes(), RAGGEDMM_WORKSPACE_ALIGNMENT);
  if (expansion.step)
    runtime::enqueue(*expansion.step, {request.device, args.stream, request.tuning.max_sms});
  runtime::enqueue_grouped_mm(request, choice, static_cast<std::byte*>(args.workspace) + expansion.bytes,
                              args.stream);
}

}  // namespace
}  // namespace raggedmm

using raggedmm::status_of_call;
using raggedmm::status_of_plan;

raggedmm_status raggedmm_grouped_mm_plan(const raggedmm_grouped_mm_args* args, raggedmm_plan* plan) {
  return status_of_plan(args, plan, raggedmm::plan_grouped_mm<raggedmm_grouped_mm_args>);
}

raggedmm_status raggedmm_grouped_mm(const raggedmm_grouped_mm_args* args) {
  return status_of_call(args, raggedmm::run_grouped_mm<raggedmm_grouped_mm_args>);
}

raggedmm_status raggedmm_grouped_mm_list_plan(const raggedmm_grouped_mm_list_args* args,
                                              raggedmm_plan* plan) {
  return status_of_plan(args, plan, raggedmm::plan_grouped_mm<raggedmm_grouped_mm_list_args>);
}

raggedmm_status raggedmm_grouped_mm_list(const raggedmm_grouped_mm_list_args* args) {
  return status_of_call(args, raggedmm::run_grouped_mm<raggedmm_grouped_mm_list_args>);
}
