// The Python binding: it fills the C structs on the stack.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "arguments.hpp"
#include "calls.hpp"
#include "eager.hpp"
#include "launches.hpp"
#include "layer.hpp"
#include "quantize.hpp"
#include "raggedmm/raggedmm.h"
#include "tensor_view.hpp"

namespace nb = nanobind;

namespace raggedmm::binding {
namespace {

nb::object grouped_mm(nb::handle mat_a, nb::handle mat_b, nb::handle out, nb::handle offs, nb::handle counts,
                      nb::handle bias, bool accumulate, nb::handle variant, nb::handle knobs,
                      nb::handle scales_a, nb::handle scales_b, nb::handle new_workspace) {
  const raggedmm_tensor a_view = view_of(mat_a, {"mat_a"});
  const Tensors b_views(mat_b, "mat_b");
  const Tensors out_views(out, "out");
  const Sizes offs_view(offs, "offs", a_view);
  const Sizes counts_view(counts, "counts", a_view);
  const Tensors bias_view(bias, "bias");
  const Scales a_scales(scales_a);
  const Scales b_scales(scales_b);
  const raggedmm_tuning tuning = tuning_of(variant, knobs);
  raggedmm_grouped_mm_args args{.struct_size = sizeof args,
                                .mat_a = &a_view,
                                .mat_b = b_views.get(),
                                .out = out_views.get(),
                                .offs = offs_view.get(),
                                .counts = counts_view.get(),
                                .bias = bias_view.get(),
                                .tuning = &tuning,
                                .accumulate = accumulate ? 1 : 0,
                                .stream = stream_of(a_view),
                                .mat_b_count = b_views.count(),
                                .out_count = out_views.count(),
                                .scales_a = a_scales.get(),
                                .scales_b = b_scales.get()};
  return plan_and_run(args, raggedmm_grouped_mm_plan, raggedmm_grouped_mm, mat_a, new_workspace);
}

// The call that serving makes for each layer: a plain forward product, with its sizes in a tensor. Returns
// the result, or None for any other call.
nb::object try_plain_forward(nb::handle mat_a, nb::handle mat_b, nb::handle offs, nb::handle counts,
                             nb::handle bias, nb::handle new_workspace) {
  if (mat_a.is_none() || mat_b.is_none() || !is_plain_call({mat_a, mat_b, offs, counts, bias}))
    return nb::none();
  raggedmm_tensor a_view{};
  raggedmm_tensor b_view{};
  try {
    a_view = view_of(mat_a, {"mat_a"});
    b_view = view_of(mat_b, {"mat_b"});
  } catch (const nb::builtin_exception&) {
    return nb::none();  // such as meta tensors, which the general path serves
  }
  if (a_view.rank != 2 || b_view.rank != 3 ||
      std::max(a_view.shape[0], b_view.shape[2]) > RAGGEDMM_MAX_EXTENT)
    return nb::none();
  const nb::object out = new_matrix(mat_a, a_view.shape[0], b_view.shape[2], dtype_of(mat_a));
  const nb::object none = nb::none();
  return grouped_mm(mat_a, mat_b, out, offs, counts, bias, false, none, none, none, none, new_workspace)
                 .is_none()
             ? out
             : none;
}

nb::object grouped_mm_list(const nb::list& mats_a, const nb::list& mats_b, const nb::list& outs,
                           nb::handle variant, nb::handle knobs, nb::handle new_workspace) {
  const Tensors a_views(mats_a, "mats_a");
  const Tensors b_views(mats_b, "mats_b");
  const Tensors out_views(outs, "outs");
  if (a_views.count() == 0 || b_views.count() != a_views.count() || out_views.count() != a_views.count()) {
    throw nb::value_error(
        "the lists are empty or differ in length, expected one tensor of each for every product");
  }
  const raggedmm_tuning tuning = tuning_of(variant, knobs);
  raggedmm_grouped_mm_list_args args{.struct_size = sizeof args,
                                     .count = a_views.count(),
                                     .mats_a = a_views.get(),
                                     .mats_b = b_views.get(),
                                     .outs = out_views.get(),
                                     .tuning = &tuning,
                                     .stream = stream_of(*a_views.get())};
  return plan_and_run(args, raggedmm_grouped_mm_list_plan, raggedmm_grouped_mm_list, mats_a[0],
                      new_workspace);
}

void load_value(const nb::bytes& data, nb::handle out) {
  const raggedmm_tensor view = view_of(out, {"out"});
  call_unlocked(raggedmm_load_value_on_device, data.data(), data.size(), &view, stream_of(view));
}

std::string device_text(const raggedmm_tensor& tensor) {
  return tensor.memory == RAGGEDMM_CUDA ? "cuda:" + std::to_string(tensor.device) : "cpu";
}

nb::object load_data_ptrs(const nb::list& tensors, nb::handle int64) {
  place_of(tensors[0], {"tensors", 0});  // refuses what is no tensor
  nb::object out = new_vector(tensors[0], static_cast<int64_t>(tensors.size()), int64);
  const raggedmm_tensor view = view_of(out, {"out"});
  std::vector<const void*> pointers;
  pointers.reserve(tensors.size());
  for (const nb::handle tensor : tensors) {
    const Name name{"tensors", static_cast<int64_t>(pointers.size())};
    const raggedmm_tensor place = place_of(tensor, name);
    if (place.memory != view.memory || (place.memory == RAGGEDMM_CUDA && place.device != view.device)) {
      throw nb::value_error((name.text() + " is on " + device_text(place) + ", expected " +
                             device_text(view) + ", where tensors[0] is")
                                .c_str());
    }
    pointers.push_back(place.data);
  }
  call_unlocked(raggedmm_load_data_ptrs_on_device, pointers.data(), pointers.size(), &view, stream_of(view));
  return out;
}

const char* backend(int32_t device) {
  const char* name = nullptr;
  call_unlocked([&] { return raggedmm_backend(device, &name); });
  return name;
}

nb::list variant_names() {
  nb::list names;
  for (int32_t i = 0; i < raggedmm_variant_count(); ++i) names.append(raggedmm_variant_name(i));
  return names;
}

}  // namespace
}  // namespace raggedmm::binding

NB_MODULE(_native, module) {
  using namespace raggedmm::binding;
  const auto any = nb::arg().none();
  main_thread =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  module.attr("MAX_EXTENT") = RAGGEDMM_MAX_EXTENT;
  module.attr("MAX_GROUPS") = RAGGEDMM_MAX_GROUPS;
  module.def("check_memory", [](nb::handle tensor, const char* name) { place_of(tensor, {name}); });
  module.def("use_tensor_type", &use_tensor_type);
  module.def("grouped_mm", &grouped_mm, any, any, any, any, any, any, nb::arg(), any, any, any, any, any);
  module.def("try_plain_forward", &try_plain_forward, any, any, any, any, any, any);
  module.def("new_vector", &new_vector);
  module.def("new_matrix", &new_matrix);
  module.def("grouped_mm_list", &grouped_mm_list, nb::arg(), nb::arg(), nb::arg(), any, any, any);
  define_launches(module);
  define_layer(module);
  define_quantize(module);
  module.def("load_value", &load_value);
  module.def("load_data_ptrs", &load_data_ptrs);
  module.def("raise_device_errors", [] { call_unlocked(raggedmm_check_device_errors); });
  module.def("backend", &backend);
  module.def("variant_names", &variant_names);
  module.def("version", &raggedmm_version);
}
