// The C entry points that make the operands of FP8 training.
#include "validate/casts.hpp"

#include "api/status.hpp"
#include "raggedmm/raggedmm.h"

namespace raggedmm {
namespace {

void describe_cast(const raggedmm_cast_args& args, Executor& executor) {
  const CastStep step = cast_step(args, executor.memory());
  executor.run_beside(*args.scale, args.stream);
  executor.add(step);
}

void describe_columns(const raggedmm_columns_args& args, Executor& executor) {
  auto [step, sized, padded_ends] = validate(args, executor.memory());
  executor.run_beside(*args.values, args.stream);
  Problem& groups = sized.problem;
  if (sized.sizes_by_value) groups.sizes = executor.on_device(groups.sizes, groups.shape.groups);
  step.blocks.table = executor.new_array<RowBlock>(step.blocks.count);
  executor.add(BlockRowsStep{groups, step.blocks, padded_ends});
  if (step.blocks.count > 0) executor.add(step);
}

}  // namespace
}  // namespace raggedmm

using namespace raggedmm;

raggedmm_status raggedmm_cast_weights_plan(const raggedmm_cast_args* args, raggedmm_plan* plan) {
  return plan_call(args, plan, describe_cast);
}

raggedmm_status raggedmm_cast_weights(const raggedmm_cast_args* args) {
  return run_call(args, describe_cast);
}

raggedmm_status raggedmm_quantize_columns_plan(const raggedmm_columns_args* args, raggedmm_plan* plan) {
  return plan_call(args, plan, describe_columns);
}

raggedmm_status raggedmm_quantize_columns(const raggedmm_columns_args* args) {
  return run_call(args, describe_columns);
}
