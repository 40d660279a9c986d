// The calls that make and rearrange quantized tensors.
#include "call.hpp"
#include "library.hpp"
#include "module.hpp"

namespace nb = nanobind;

namespace raggedmm::binding {
namespace {

raggedmm_quantize_args args_of(Call& call) {
  const raggedmm_tensor& values = call.required_tensor("x"_slot);
  const Operand data = call.operand("data"_slot);
  return {.struct_size = sizeof(raggedmm_quantize_args),
          .values = &values,
          .data = data.tensors,
          .scales = data.scales,
          .counts = call.tensor("counts"_slot),
          .floors_scales = call.flag("floors_scales"_slot),
          .has_global_scale = call.flag("has_global_scale"_slot),
          .stream = stream_of(values),
          .power_of_two_scales = call.flag("power_of_two_scales"_slot)};
}

void cast_weights(const nb::dict& slots) {
  Call call(slots);
  const Operand weights = call.operand("weights"_slot);
  raggedmm_cast_args args{.struct_size = sizeof args,
                          .weights = weights.tensors,
                          .weights_count = weights.count,
                          .data = call.tensor("data"_slot),
                          .transposed = call.tensor("transposed"_slot),
                          .scale = &call.required_tensor("scale"_slot),
                          .power_of_two_scales = call.flag("power_of_two_scales"_slot),
                          .format = call.format("format"_slot),
                          .transposed_scale = call.tensor("transposed_scale"_slot)};
  plan_and_run(args, raggedmm_cast_weights_plan, raggedmm_cast_weights, *args.scale);
}

void quantize_columns(const nb::dict& slots) {
  Call call(slots);
  const raggedmm_tensor& values = call.required_tensor("x"_slot);
  const Operand data = call.operand("data"_slot);
  raggedmm_columns_args args{.struct_size = sizeof args,
                             .values = &values,
                             .offs = call.sizes("offs"_slot, values),
                             .counts = call.sizes("counts"_slot, values),
                             .data = data.tensors,
                             .scales = data.scales,
                             .padded_offs = call.tensor("padded_offs"_slot),
                             .power_of_two_scales = call.flag("power_of_two_scales"_slot)};
  plan_and_run(args, raggedmm_quantize_columns_plan, raggedmm_quantize_columns, values);
}

void quantize(const nb::dict& slots) {
  Call call(slots);
  raggedmm_quantize_args args = args_of(call);
  plan_and_run(args, raggedmm_quantize_plan, raggedmm_quantize, *args.values);
}

void dequantize(const nb::dict& slots) {
  Call call(slots);
  const raggedmm_quantize_args args = args_of(call);
  call_unlocked(raggedmm_dequantize, &args);
}

void prepare(nb::handle data, nb::handle out, bool are_integers) {
  const raggedmm_tensor data_view = view_of(data, {"data"});
  const raggedmm_tensor out_view = view_of(out, {"out"});
  call_unlocked(are_integers ? raggedmm_prepare_int4 : raggedmm_prepare, &data_view, &out_view,
                stream_of(data_view));
}

void swizzle_scales(const nb::dict& slots) {
  Call call(slots);
  const raggedmm_tensor& scale = call.required_tensor("scale"_slot);
  call_unlocked(raggedmm_swizzle_scales, &scale, call.tensor("offs"_slot), call.tensor("out"_slot),
                stream_of(scale));
}

nb::tuple transform_and_load(int64_t transform, const nb::dict& slots) {
  Call call(slots);
  const Operand list = call.operand("tensors"_slot);
  if (list.scales != nullptr) throw nb::type_error("tensors[0] is QuantizedTensor, expected a Tensor");
  raggedmm_transform_args args{
      .struct_size = sizeof args, .transform = transform, .count = list.count, .tensors = list.tensors};
  size_t bytes = 0;
  raise_on_failure(raggedmm_transformed_bytes(&args, &bytes));
  raggedmm_tensor pointers = unallocated(*list.tensors, RAGGEDMM_INT64, {list.count});
  raggedmm_tensor buffer = unallocated(*list.tensors, RAGGEDMM_UINT8, {static_cast<int64_t>(bytes)});
  const nb::tuple results = nb::make_tuple(allocate(pointers), allocate(buffer));
  args.pointers = &pointers;
  args.buffer = &buffer;
  args.stream = stream_of(buffer);
  call_unlocked(raggedmm_transform_and_load_data_ptrs_on_device, &args);
  return results;
}

}  // namespace

void define_quantize(nb::module_& module) {
  module.def("use_quantized_type", &use_quantized_type);
  module.def("quantize", &quantize);
  module.def("cast_weights", &cast_weights);
  module.def("quantize_columns", &quantize_columns);
  module.def("dequantize", &dequantize);
  module.def("prepare", &prepare);
  module.def("swizzle_scales", &swizzle_scales);
  module.def("transform_and_load", &transform_and_load);
}

}  // namespace raggedmm::binding
