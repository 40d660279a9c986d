#include "eager.hpp"

#include <algorithm>
#include <array>

#include "tensor_view.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace raggedmm::binding {
namespace {

nb::object interned(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }
bool is_true(const nb::object& value) { return PyObject_IsTrue(value.ptr()) != 0; }

struct PyTorch {
  nb::object torch = nb::module_::import_("torch");
  nb::object core = torch.attr("_C");
  nb::object tensor_type = torch.attr("Tensor");
  nb::object parameter_type = torch.attr("nn").attr("Parameter");
  std::array<nb::object, 4> watchers = {core.attr("_len_torch_dispatch_stack"),
                                        core.attr("_are_functorch_transforms_active"),
                                        core.attr("_is_tracing"), core.attr("_is_any_autocast_enabled")};
  nb::object is_grad_enabled = torch.attr("is_grad_enabled");
  nb::object forward_ad = torch.attr("autograd").attr("forward_ad");
  // The allocators that code from torch.compile calls. They skip the dispatcher, and know only the current
  // GPU.
  nb::object guards = core.attr("_dynamo").attr("guards");
  nb::object empty_on_cpu = nb::getattr(guards, "_empty_strided_cpu", nb::none());
  nb::object empty_on_gpu = nb::getattr(guards, "_empty_strided_cuda", nb::none());
  nb::object current_gpu = nb::getattr(core, "_cuda_getDevice", nb::none());
  nb::object current_level = interned("_current_level");
  nb::object requires_grad = interned("requires_grad");
  nb::object is_neg = interned("is_neg");
  nb::object dtype = interned("dtype");
};

// Never destroyed: Python is gone by the time that static objects are. The GIL guards it.
const PyTorch& pytorch() {
  static const PyTorch* instance = nullptr;
  if (instance == nullptr) instance = new PyTorch;
  return *instance;
}

nb::object new_tensor(nb::handle like, const nb::tuple& shape, const nb::tuple& strides, nb::handle dtype) {
  const PyTorch& torch = pytorch();
  const raggedmm_tensor place = place_of(like, {"the first tensor"});
  const bool on_gpu = place.memory == RAGGEDMM_CUDA;
  const nb::object& empty = on_gpu ? torch.empty_on_gpu : torch.empty_on_cpu;
  if (!empty.is_none() && (!on_gpu || nb::cast<int32_t>(torch.current_gpu()) == place.device)) {
    return empty(shape, strides, dtype);
  }
  return like.attr("new_empty")(shape, "dtype"_a = dtype);
}

}  // namespace

bool is_plain_call(std::initializer_list<nb::handle> tensors) {
  const PyTorch& torch = pytorch();
  if (std::ranges::any_of(torch.watchers, [](const nb::object& watcher) { return is_true(watcher()); }) ||
      nb::cast<int>(nb::getattr(torch.forward_ad, torch.current_level)) >= 0) {
    return false;
  }
  const bool records_gradients = is_true(torch.is_grad_enabled());
  return std::ranges::all_of(tensors, [&](nb::handle tensor) {
    if (tensor.is_none()) return true;
    return (tensor.type().is(torch.tensor_type) || tensor.type().is(torch.parameter_type)) &&
           !(records_gradients && is_true(nb::getattr(tensor, torch.requires_grad))) &&
           !is_true(tensor.attr(torch.is_neg)());
  });
}

nb::object new_vector(nb::handle like, int64_t length, nb::handle dtype) {
  return new_tensor(like, nb::make_tuple(length), nb::make_tuple(1), dtype);
}

nb::object new_matrix(nb::handle like, int64_t rows, int64_t columns, nb::handle dtype) {
  return new_tensor(like, nb::make_tuple(rows, columns), nb::make_tuple(std::max<int64_t>(columns, 1), 1),
                    dtype);
}

nb::object dtype_of(nb::handle tensor) { return nb::getattr(tensor, pytorch().dtype); }

}  // namespace raggedmm::binding
