// The C entry points of the grouped products.
#include <array>
#include <optional>
#include <utility>

#include "api/status.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/product.hpp"

namespace raggedmm {
namespace {

struct Operand {
  const char* name;
  const raggedmm_tensor* tensors;
  bool is_list;
};

void multiply(Request request, const std::array<Operand, 2>& operands, void* stream, Executor& executor) {
  executor.run_beside(request, stream);
  executor.expect_aligned_workspace();
  const Unreadable found = executor.multiply(request);
  std::array indices = {found.left, found.right};
  if (request.transposed) std::swap(indices[0], indices[1]);
  for (int which = 0; which < 2; ++which) {
    const std::optional<int32_t> index = indices[which];
    if (!index) continue;
    const auto& [name, tensors, is_list] = operands[which];
    const char* dense = is_list ? "in a dimension that is the same for the whole list"
                                : "in a dimension that the groups do not split";
    executor.ask_for_copy(which, {name, &tensors[*index], 2, 3, is_list ? *index : -1},
                          request.problem.right_format != Format::kNone ? kDenseCodes : dense);
  }
}

void describe_product(const raggedmm_grouped_mm_args& args, Executor& executor) {
  multiply(validate(args, executor.memory()),
           {{{"mat_a", args.mat_a, false}, {"mat_b", args.mat_b, args.mat_b_count > 0}}}, args.stream,
           executor);
}

void describe_list(const raggedmm_grouped_mm_list_args& args, Executor& executor) {
  multiply(validate(args, executor.memory()),
           {{{"mats_a", args.mats_a, true}, {"mats_b", args.mats_b, true}}}, args.stream, executor);
}

}  // namespace
}  // namespace raggedmm

using namespace raggedmm;

raggedmm_status raggedmm_grouped_mm_plan(const raggedmm_grouped_mm_args* args, raggedmm_plan* plan) {
  return plan_call(args, plan, describe_product);
}

raggedmm_status raggedmm_grouped_mm(const raggedmm_grouped_mm_args* args) {
  return run_call(args, describe_product);
}

raggedmm_status raggedmm_grouped_mm_list_plan(const raggedmm_grouped_mm_list_args* args,
                                              raggedmm_plan* plan) {
  return plan_call(args, plan, describe_list);
}

raggedmm_status raggedmm_grouped_mm_list(const raggedmm_grouped_mm_list_args* args) {
  return run_call(args, describe_list);
}
