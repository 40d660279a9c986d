// The C entry points. No exception leaves them.
#include "raggedmm/raggedmm.h"

#include <cinttypes>
#include <cstdio>
#include <exception>
#include <string>
#include <utility>

#include "core/failure.hpp"
#include "core/request.hpp"
#include "cpu/grouped_mm.hpp"
#include "runtime/choice.hpp"
#include "runtime/gpu.hpp"

namespace raggedmm {
namespace {

thread_local Message last_error{};

template <class Body>
raggedmm_status status_of(const Body& body) noexcept {
  try {
    body();
    return RAGGEDMM_OK;
  } catch (const Failure& failure) {
    last_error = failure.message;
    return failure.status;
  } catch (const std::exception& error) {
    std::snprintf(last_error.data(), last_error.size(), "%s", error.what());
    return RAGGEDMM_RUNTIME_ERROR;
  }
}

// Whether mat_a, and whether mat_b, must be copied.
std::pair<bool, bool> copies_needed(const Request& request, const runtime::Choice& choice) {
  if (request.transposed) return {choice.right.needs_copy, choice.left.needs_copy};
  return {choice.left.needs_copy, choice.right.needs_copy};
}

[[noreturn]] void refuse_layout(const char* name, const raggedmm_tensor& tensor) {
  const int64_t* strides = &tensor.strides[tensor.rank - 2];
  fail(
      RAGGEDMM_UNSUPPORTED_LAYOUT,
      "%s has address %p and strides [%s%" PRId64 ", %" PRId64
      "], expected a 16-byte aligned address, a stride of 1 in a dimension that the groups do not split, and "
      "other strides that are positive multiples of 16 bytes",
      name, tensor.data, tensor.rank == 3 ? (std::to_string(tensor.strides[0]) + ", ").c_str() : "",
      strides[0], strides[1]);
}

void require_workspace(const raggedmm_grouped_mm_args& args, size_t bytes) {
  if (bytes == 0) return;
  RAGGEDMM_REQUIRE(args.workspace_bytes >= bytes, "workspace_bytes is %zu, expected at least %zu",
                   args.workspace_bytes, bytes);
  RAGGEDMM_REQUIRE(args.workspace != nullptr &&
                       reinterpret_cast<uintptr_t>(args.workspace) % RAGGEDMM_WORKSPACE_ALIGNMENT == 0,
                   "workspace is %p, expected an address that is not NULL and is a multiple of %d",
                   args.workspace, RAGGEDMM_WORKSPACE_ALIGNMENT);
}

void plan_grouped_mm(const raggedmm_grouped_mm_args& args, raggedmm_plan& plan) {
  const Request request = validate(args);
  if (!request.on_gpu) {
    plan = {.struct_size = sizeof plan, .variant = "cpu"};
    return;
  }
  const runtime::Choice choice = runtime::choose(request);
  const auto [copy_a, copy_b] = copies_needed(request, choice);
  plan = {.struct_size = sizeof plan,
          .workspace_bytes = choice.workspace_bytes(),
          .variant = copy_a || copy_b ? nullptr : runtime::kVariants[choice.variant].name,
          .copy_a = copy_a ? 1 : 0,
          .copy_b = copy_b ? 1 : 0};
}

void run_grouped_mm(const raggedmm_grouped_mm_args& args) {
  const Request request = validate(args);
  if (!request.on_gpu) {
    cpu::grouped_mm(request.problem);
    return;
  }
  const runtime::Choice choice = runtime::choose(request);
  const auto [copy_a, copy_b] = copies_needed(request, choice);
  if (copy_a) refuse_layout("mat_a", *args.mat_a);
  if (copy_b) refuse_layout("mat_b", *args.mat_b);
  require_workspace(args, choice.workspace_bytes());
  runtime::enqueue_grouped_mm(request, choice, args.workspace, args.stream);
}

}  // namespace
}  // namespace raggedmm

using raggedmm::require_sized;
using raggedmm::status_of;

raggedmm_status raggedmm_grouped_mm_plan(const raggedmm_grouped_mm_args* args, raggedmm_plan* plan) {
  return status_of(
      [&] { raggedmm::plan_grouped_mm(require_sized("args", args), require_sized("plan", plan)); });
}

raggedmm_status raggedmm_grouped_mm(const raggedmm_grouped_mm_args* args) {
  return status_of([&] { raggedmm::run_grouped_mm(require_sized("args", args)); });
}

raggedmm_status raggedmm_check_device_errors() { return status_of(raggedmm::runtime::check_device_errors); }

const char* raggedmm_last_error() { return raggedmm::last_error.data(); }

const char* raggedmm_version() { return RAGGEDMM_VERSION; }

int32_t raggedmm_variant_count() { return static_cast<int32_t>(raggedmm::runtime::built_variants().size()); }

const char* raggedmm_variant_name(int32_t index) {
  return index >= 0 && index < raggedmm_variant_count() ? raggedmm::runtime::built_variants()[index].name
                                                        : nullptr;
}
