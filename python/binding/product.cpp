// The grouped products. _gemm/product.py has the table of their slots.
#include "call.hpp"
#include "library.hpp"
#include "module.hpp"
#include "unchecked.hpp"

namespace nb = nanobind;

namespace raggedmm::binding {
namespace {

// All but `out`.
raggedmm_grouped_mm_args args_of(Call& call) {
  const Operand a = call.operand("mat_a"_slot);
  const Operand b = call.operand("mat_b"_slot, true);
  if (a.tensors == nullptr || a.count > 0 || b.tensors == nullptr)
    throw nb::type_error("mat_a is no tensor, or mat_b is None");
  return {.struct_size = sizeof(raggedmm_grouped_mm_args),
          .mat_a = a.tensors,
          .mat_b = b.tensors,
          .offs = call.sizes("offs"_slot, *a.tensors),
          .counts = call.sizes("counts"_slot, *a.tensors),
          .bias = call.tensor("bias"_slot),
          .tuning = call.tuning("tuning"_slot),
          .mat_b_count = b.count,
          .scales_a = a.scales,
          .scales_b = b.scales};
}

nb::object grouped_mm(const nb::dict& slots) {
  Call call(slots);
  raggedmm_grouped_mm_args args = args_of(call);
  const Operand out = call.operand("out"_slot);
  args.out = out.tensors;
  args.out_count = out.count;
  args.accumulate = call.flag("accumulate"_slot);
  if (const raggedmm_tensor* workspace = call.tensor("workspace"_slot)) {
    args.workspace = workspace->data;
    args.workspace_bytes = workspace->shape[0];
  }
  return plan_and_run(args, raggedmm_grouped_mm_plan, raggedmm_grouped_mm, *args.mat_a);
}

raggedmm_tensor result_of(const raggedmm_grouped_mm_args& args, nb::handle out_dtype) {
  const Operand a{args.mat_a};
  const Operand b{args.mat_b, args.mat_b_count};
  int32_t dtype = args.scales_a != nullptr ? int32_t{RAGGEDMM_BFLOAT16} : args.mat_a->dtype;
  if (!out_dtype.is_none()) dtype = code_of(out_dtype);
  if (a.rank() != b.rank()) return unallocated(*args.mat_a, dtype, {a.extent(2), b.extent(1)});
  const Operand sizes{args.offs != nullptr ? args.offs : args.counts};
  return unallocated(*args.mat_a, dtype,
                     {a.rank() == 3 ? a.extent(3) : sizes.extent(1), a.extent(2), b.extent(1)});
}

// Returns the result, and whether autograd must record it; or None.
nb::object try_grouped_mm(const nb::dict& slots) {
  return try_unchecked(slots, [](Call& call) -> nb::object {
    raggedmm_grouped_mm_args args = args_of(call);
    raggedmm_tensor out = result_of(args, call["out_dtype"_slot]);
    args.out = &out;
    call.sign(out.dtype);
    const size_t bytes = workspace_bytes_of(call, args, raggedmm_grouped_mm_plan);
    const nb::object result = allocate(out);
    run_with_workspace(args, raggedmm_grouped_mm, bytes, out);
    return nb::make_tuple(result, call.needs_gradient());
  });
}

nb::object grouped_mm_list(const nb::dict& slots) {
  Call call(slots);
  const Operand a = call.operand("mats_a"_slot);
  const Operand b = call.operand("mats_b"_slot);
  const Operand outs = call.operand("outs"_slot);
  if (a.count == 0 || b.count != a.count || outs.count != a.count)
    throw nb::value_error(
        "the lists are empty or differ in length, expected one tensor of each for every product");
  raggedmm_grouped_mm_list_args args{.struct_size = sizeof args,
                                     .count = a.count,
                                     .mats_a = a.tensors,
                                     .mats_b = b.tensors,
                                     .outs = outs.tensors,
                                     .tuning = call.tuning("tuning"_slot)};
  return plan_and_run(args, raggedmm_grouped_mm_list_plan, raggedmm_grouped_mm_list, *a.tensors);
}

nb::object new_matrix(nb::handle like, int64_t rows, int64_t columns, nb::handle dtype) {
  const raggedmm_tensor place = view_of(like, {"mats_a", 0});
  raggedmm_tensor matrix =
      unallocated(place, dtype.is_none() ? place.dtype : code_of(dtype), {rows, columns});
  return allocate(matrix);
}

}  // namespace

void define_product(nb::module_& module) {
  module.def("grouped_mm", &grouped_mm);
  module.def("try_grouped_mm", &try_grouped_mm);
  module.def("grouped_mm_list", &grouped_mm_list);
  module.def("new_matrix", &new_matrix, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace raggedmm::binding
