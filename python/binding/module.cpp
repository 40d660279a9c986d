// The Python binding: it fills the C structs on the stack, and turns statuses into exceptions.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "raggedmm/raggedmm.h"
#include "tensor_view.hpp"

namespace nb = nanobind;

namespace raggedmm::binding {
namespace {

void raise_on_failure(raggedmm_status status) {
  if (status == RAGGEDMM_OK) return;
  if (status == RAGGEDMM_INVALID_ARGUMENT || status == RAGGEDMM_UNSUPPORTED_LAYOUT) {
    throw nb::value_error(raggedmm_last_error());
  }
  throw std::runtime_error(raggedmm_last_error());
}

// A tensor argument that may be None, or a list of integers.
class OptionalTensor {
 public:
  OptionalTensor(nb::handle object, const char* name) {
    if (object.is_none()) return;
    if (!nb::isinstance<nb::list>(object)) {
      view_ = view_of(object, name);
      return;
    }
    if (!nb::try_cast(object, values_)) {
      throw nb::value_error(
          (std::string(name) + " is " + nb::repr(object).c_str() + ", expected 64-bit integers").c_str());
    }
    view_ = {.data = values_.data(),
             .dtype = RAGGEDMM_INT64,
             .memory = RAGGEDMM_BY_VALUE,
             .rank = 1,
             .shape = {static_cast<int64_t>(values_.size())},
             .strides = {1}};
  }

  [[nodiscard]] const raggedmm_tensor* get() const { return view_ ? &*view_ : nullptr; }

 private:
  std::vector<int64_t> values_;
  std::optional<raggedmm_tensor> view_;
};

// `knobs` lists the integer fields of raggedmm_tuning, in order.
raggedmm_tuning tuning_of(nb::handle variant, nb::handle knobs) {
  raggedmm_tuning tuning{.struct_size = sizeof tuning};
  if (!variant.is_none()) tuning.variant = nb::cast<const char*>(variant);
  if (knobs.is_none()) return tuning;
  size_t index = 0;
  for (int32_t* field :
       {&tuning.max_sms, &tuning.schedule, &tuning.band, &tuning.l2_promotion_a, &tuning.l2_promotion_b,
        &tuning.eviction_a, &tuning.eviction_b, &tuning.eviction_out}) {
    *field = nb::cast<int32_t>(knobs[index++]);
  }
  return tuning;
}

// Runs the product and returns None, or returns what it lacks: (copy_a, copy_b, workspace_bytes).
nb::object grouped_mm(nb::handle mat_a, nb::handle mat_b, nb::handle out, nb::handle offs, nb::handle counts,
                      nb::handle bias, bool accumulate, nb::handle variant, nb::handle knobs,
                      nb::handle workspace) {
  const raggedmm_tensor a_view = view_of(mat_a, "mat_a");
  const raggedmm_tensor b_view = view_of(mat_b, "mat_b");
  const raggedmm_tensor out_view = view_of(out, "out");
  const OptionalTensor offs_view(offs, "offs");
  const OptionalTensor counts_view(counts, "counts");
  const OptionalTensor bias_view(bias, "bias");
  const raggedmm_tuning tuning = tuning_of(variant, knobs);
  raggedmm_grouped_mm_args args{.struct_size = sizeof args,
                                .mat_a = &a_view,
                                .mat_b = &b_view,
                                .out = &out_view,
                                .offs = offs_view.get(),
                                .counts = counts_view.get(),
                                .bias = bias_view.get(),
                                .tuning = &tuning,
                                .accumulate = accumulate ? 1 : 0};
  if (!workspace.is_none()) {
    const raggedmm_tensor words = view_of(workspace, "workspace");
    args.workspace = words.data;
    args.workspace_bytes = words.shape[0] * sizeof(int32_t);
  }

  raggedmm_plan plan{.struct_size = sizeof plan};
  raise_on_failure(raggedmm_grouped_mm_plan(&args, &plan));
  if (plan.copy_a != 0 || plan.copy_b != 0 || plan.workspace_bytes > args.workspace_bytes) {
    return nb::make_tuple(plan.copy_a != 0, plan.copy_b != 0, plan.workspace_bytes);
  }
  if (a_view.memory == RAGGEDMM_CUDA) args.stream = current_stream(a_view.device);
  raggedmm_status status = RAGGEDMM_OK;
  {
    const nb::gil_scoped_release unlocked;  // a launch blocks when the GPU's queue is full
    status = raggedmm_grouped_mm(&args);
  }
  raise_on_failure(status);
  return nb::none();
}

void raise_device_errors() {
  raggedmm_status status = RAGGEDMM_OK;
  {
    const nb::gil_scoped_release unlocked;
    status = raggedmm_check_device_errors();
  }
  raise_on_failure(status);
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
  module.def("use_tensor_type", &use_tensor_type);
  module.def("grouped_mm", &grouped_mm, any, any, any, any, any, any, nb::arg(), any, any, any);
  module.def("raise_device_errors", &raise_device_errors);
  module.def("variant_names", &variant_names);
  module.def("version", &raggedmm_version);
}
