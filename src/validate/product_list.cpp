// Validation of grouped_mm_list. Its problems become slabs that each have their own shape and tensors.
#include <algorithm>

#include "validate/product.hpp"
#include "validate/tensor_lists.hpp"

namespace raggedmm {

Request validate(const raggedmm_grouped_mm_list_args& args, CallMemory& memory) {
  const TensorList mats_a("mats_a", args.mats_a, args.count);
  const TensorList mats_b("mats_b", args.mats_b, args.count);
  const TensorList outs("outs", args.outs, args.count);
  Request request{.problem = {.shape = {.split = Split::kSlabs, .groups = mats_a.size()},
                              .accumulate = args.accumulate != 0},
                  .tuning = checked_tuning(args.tuning)};
  if (mats_a.size() == 0) return request;

  const Argument first = mats_a[0];
  const Argument first_out = outs[0];
  require_operand(first);
  first_out.require_dtype({first.dtype(), DType::kFloat32});
  Problem& problem = request.problem;
  const auto lefts = memory.arena.new_array<ListedMatrix>(mats_a.size());
  const auto rights = memory.arena.new_array<ListedMatrix>(mats_a.size());
  const auto results = memory.arena.new_array<ListedMatrix>(mats_a.size());
  const auto shapes = memory.arena.new_array<ListedShape>(mats_a.size());
  Outputs outputs(memory);
  for (int32_t i = 0; i < mats_a.size(); ++i) {
    const Argument a = mats_a[i];
    const Argument b = mats_b[i];
    const Argument out = outs[i];
    a.require_dtype({first.dtype()});
    a.require_device_of(first);
    require_matching_operands(a, b);
    out.require_shape({a.extent(0), b.extent(1)});
    out.require_dtype({first_out.dtype()});
    out.require_device_of(first);
    outputs.add(out);
    lefts[i] = listed_matrix_of(a);
    rights[i] = listed_matrix_of(b);
    results[i] = listed_matrix_of(out);
    const ListedShape& own = shapes[i] = ListedShape{a.extent(0), b.extent(1), a.extent(1)};
    problem.shape.rows = std::max(problem.shape.rows, own.rows);
    problem.shape.columns = std::max(problem.shape.columns, own.columns);
    problem.shape.depth = std::max(problem.shape.depth, own.depth);
  }
  outputs.require_apart_from_each_other();
  for (int32_t i = 0; i < mats_a.size(); ++i) {
    outputs.require_apart_from(mats_a[i]);
    outputs.require_apart_from(mats_b[i]);
  }

  problem.shapes = shapes.data();
  problem.left.list = lefts.data();
  problem.right.list = rights.data();
  problem.out.list = results.data();
  problem.input_dtype = first.dtype();
  problem.out_dtype = first_out.dtype();
  request.on_gpu = first.is_on_gpu();
  request.device = first->device;
  return request;
}

}  // namespace raggedmm
