#include "pytorch.hpp"

#include <algorithm>
#include <array>

#include "core/dtype.hpp"
#include "tensor_view.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace raggedmm::binding {
namespace {

bool is_true(const nb::object& value) { return PyObject_IsTrue(value.ptr()) != 0; }

nb::object checked(nb::handle result) {
  if (!result.is_valid()) throw nb::python_error();
  return nb::steal(result);
}

// A list has every tensor asked, and a call through Python would double the cost of that.
PyCFunction method_without_arguments(const nb::object& bound) {
  if (PyCFunction_GetFlags(bound.ptr()) != METH_NOARGS)
    throw nb::import_error(
        "this PyTorch has another Tensor.is_neg, expected a version that this raggedmm supports");
  return PyCFunction_GetFunction(bound.ptr());
}

struct PyTorch {
  explicit PyTorch(nb::handle private_names) : hidden(nb::borrow(private_names)) {
    for (int32_t code = 1; name_of(static_cast<DType>(code)) != nullptr; ++code)
      dtypes.at(code) = torch.attr(name_of(static_cast<DType>(code)));
  }

  nb::object hidden;
  nb::object torch = nb::module_::import_("torch");
  nb::object tensor_type = torch.attr("Tensor");
  nb::object parameter_type = torch.attr("nn").attr("Parameter");
  nb::object is_grad_enabled = torch.attr("is_grad_enabled");
  PyCFunction is_neg = method_without_arguments(torch.attr("empty")(0, "device"_a = "meta").attr("is_neg"));
  nb::object requires_grad = nb::steal(PyUnicode_InternFromString("requires_grad"));
  std::array<nb::object, 16> dtypes;

  std::array<nb::object, 3> tracers = {hidden.attr("count_dispatch_modes"), hidden.attr("is_transforming"),
                                       hidden.attr("is_jit_tracing")};
  nb::object is_autocasting = hidden.attr("is_autocasting");
  nb::object is_forward_mode = hidden.attr("is_forward_mode");
  nb::object empty_on_cpu = hidden.attr("empty_on_cpu");
  nb::object empty_on_gpu = hidden.attr("empty_on_current_gpu");
  nb::object current_gpu = hidden.attr("current_gpu");
};

// Never destroyed: Python is gone by the time that static objects are.
const PyTorch* pytorch = nullptr;

nb::object tuple_of(const int64_t* values, int32_t count) {
  nb::object tuple = nb::steal(PyTuple_New(count));
  for (int32_t i = 0; i < count; ++i) PyTuple_SetItem(tuple.ptr(), i, PyLong_FromLongLong(values[i]));
  return tuple;
}

}  // namespace

void use_pytorch(nb::handle private_names) {
  pytorch = new PyTorch(private_names);
  use_tensor_type(pytorch->tensor_type);
}

bool is_traced() {
  return std::ranges::any_of(pytorch->tracers, [](const nb::object& tracer) { return is_true(tracer()); });
}

bool is_eager() {
  return !is_traced() && !is_true(pytorch->is_autocasting()) && !is_true(pytorch->is_forward_mode());
}

bool records_gradients() { return is_true(pytorch->is_grad_enabled()); }

bool is_plain(nb::handle tensor) {
  return (tensor.type().is(pytorch->tensor_type) || tensor.type().is(pytorch->parameter_type)) &&
         !is_true(checked(pytorch->is_neg(tensor.ptr(), nullptr)));
}

bool requires_grad(nb::handle tensor) { return is_true(nb::getattr(tensor, pytorch->requires_grad)); }

nb::handle dtype_of(int32_t code) { return pytorch->dtypes.at(code); }

int32_t code_of(nb::handle dtype) {
  const auto& dtypes = pytorch->dtypes;
  const auto* found = std::ranges::find_if(dtypes, [&](const nb::object& each) { return each.is(dtype); });
  return found == dtypes.end() ? 0 : static_cast<int32_t>(found - dtypes.begin());
}

raggedmm_tensor unallocated(const raggedmm_tensor& like, int32_t dtype,
                            std::initializer_list<int64_t> shape) {
  raggedmm_tensor tensor{nullptr, dtype, like.memory, like.device, static_cast<int32_t>(shape.size())};
  std::ranges::copy(shape, tensor.shape);
  uint64_t stride = 1;  // it may wrap for a shape that the plan refuses
  for (int32_t i = tensor.rank - 1; i >= 0; --i) {
    tensor.strides[i] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(tensor.shape[i], 1);
  }
  return tensor;
}

nb::object allocate(raggedmm_tensor& tensor) {
  const bool on_gpu = tensor.memory == RAGGEDMM_CUDA;
  const nb::object shape = tuple_of(tensor.shape, tensor.rank);
  const nb::object strides = tuple_of(tensor.strides, tensor.rank);
  const nb::object& empty = on_gpu ? pytorch->empty_on_gpu : pytorch->empty_on_cpu;
  nb::object owner;
  if (!empty.is_none() && (!on_gpu || nb::cast<int32_t>(pytorch->current_gpu()) == tensor.device)) {
    owner = empty(shape, strides, dtype_of(tensor.dtype));
  } else {
    owner = pytorch->torch.attr("empty_strided")(shape, strides, "dtype"_a = dtype_of(tensor.dtype),
                                                 "device"_a = device_text(tensor).c_str());
  }
  tensor.data = address_of_new(owner);
  return owner;
}

}  // namespace raggedmm::binding
