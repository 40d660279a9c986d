#include "quantize.hpp"

#include "arguments.hpp"
#include "calls.hpp"
#include "eager.hpp"

namespace nb = nanobind;

namespace raggedmm::binding {
namespace {

// Calls use(args).
template <class Use>
void with_quantize_args(nb::handle values, nb::handle data, nb::handle scales, const Use& use) {
  const raggedmm_tensor values_view = view_of(values, {"x"});
  const raggedmm_tensor data_view = view_of(data, {"data"});
  const Scales scales_view(scales);
  use(raggedmm_quantize_args{.struct_size = sizeof(raggedmm_quantize_args),
                             .values = &values_view,
                             .data = &data_view,
                             .scales = scales_view.get(),
                             .stream = stream_of(values_view)});
}

void quantize(nb::handle values, nb::handle data, nb::handle scales, nb::handle counts, bool floors_scales,
              bool has_global_scale, nb::handle new_workspace) {
  with_quantize_args(values, data, scales, [&](raggedmm_quantize_args args) {
    const Tensors counts_view(counts, "counts");
    args.counts = counts_view.get();
    args.floors_scales = floors_scales ? 1 : 0;
    args.has_global_scale = has_global_scale ? 1 : 0;
    plan_and_run(args, raggedmm_quantize_plan, raggedmm_quantize, values, new_workspace);
  });
}

void dequantize(nb::handle values, nb::handle data, nb::handle scales) {
  with_quantize_args(values, data, scales,
                     [](const raggedmm_quantize_args& args) { call_unlocked(raggedmm_dequantize, &args); });
}

void prepare(nb::handle data, nb::handle out) {
  const raggedmm_tensor data_view = view_of(data, {"data"});
  const raggedmm_tensor out_view = view_of(out, {"out"});
  call_unlocked(raggedmm_prepare, &data_view, &out_view, stream_of(data_view));
}

void swizzle_scales(nb::handle scale, nb::handle offs, nb::handle out) {
  const raggedmm_tensor scale_view = view_of(scale, {"scale"});
  const Tensors offs_view(offs, "offs");
  const raggedmm_tensor out_view = view_of(out, {"out"});
  call_unlocked(raggedmm_swizzle_scales, &scale_view, offs_view.get(), &out_view, stream_of(scale_view));
}

nb::tuple transform_and_load(int64_t transform, const nb::list& tensors, nb::handle int64, nb::handle uint8) {
  const Tensors views(tensors, "tensors");
  raggedmm_transform_args args{
      .struct_size = sizeof args, .transform = transform, .count = views.count(), .tensors = views.get()};
  size_t bytes = 0;
  raise_on_failure(raggedmm_transformed_bytes(&args, &bytes));
  const nb::object pointers = new_vector(tensors[0], views.count(), int64);
  const nb::object buffer = new_vector(tensors[0], static_cast<int64_t>(bytes), uint8);
  const raggedmm_tensor pointers_view = view_of(pointers, {"pointers"});
  const raggedmm_tensor buffer_view = view_of(buffer, {"buffer"});
  args.pointers = &pointers_view;
  args.buffer = &buffer_view;
  args.stream = stream_of(buffer_view);
  call_unlocked(raggedmm_transform_and_load_data_ptrs_on_device, &args);
  return nb::make_tuple(pointers, buffer);
}

}  // namespace

void define_quantize(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("quantize", &quantize, any, any, any, any, nb::arg(), nb::arg(), any);
  module.def("dequantize", &dequantize);
  module.def("prepare", &prepare);
  module.def("swizzle_scales", &swizzle_scales, any, any, any);
  module.def("transform_and_load", &transform_and_load);
}

}  // namespace raggedmm::binding
