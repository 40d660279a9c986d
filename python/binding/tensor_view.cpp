#include "tensor_view.hpp"

#include <nanobind/ndarray.h>

#include <string>

namespace nb = nanobind;

namespace raggedmm::binding {
namespace {

// The layout of DLPackExchangeAPI, major version 1.
struct ExchangeTable {
  uint32_t major_version, minor_version;
  const ExchangeTable* older_version;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*export_borrowed)(void* object, nb::dlpack::dltensor* out);
  int (*current_stream)(int32_t device_type, int32_t device, void** stream);
};

constexpr int32_t kDlCpu = 1;
constexpr int32_t kDlCuda = 2;
constexpr int32_t kDlPinnedHost = 3;
constexpr uint8_t kDlE4M3 = 10;
constexpr uint8_t kDlE8M0 = 14;

const ExchangeTable* table = nullptr;
PyTypeObject* tensor_type = nullptr;

// PyTorch 2.10 publishes the table's address as an integer, under another name than later versions.
const ExchangeTable* table_of(nb::handle type) {
  nb::object published = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (published.is_none()) published = nb::getattr(type, "__c_dlpack_exchange_api__", nb::none());
  if (nb::isinstance<nb::capsule>(published)) {
    return static_cast<const ExchangeTable*>(nb::borrow<nb::capsule>(published).data());
  }
  if (nb::isinstance<nb::int_>(published))
    return static_cast<const ExchangeTable*>(PyLong_AsVoidPtr(published.ptr()));
  return nullptr;
}

// Zero for a dtype that the library does not know.
int32_t dtype_code_of(nb::dlpack::dtype dtype) {
  using enum nb::dlpack::dtype_code;
  const auto code = static_cast<nb::dlpack::dtype_code>(dtype.code);
  if (code == Bfloat && dtype.bits == 16) return RAGGEDMM_BFLOAT16;
  if (code == Float && dtype.bits == 16) return RAGGEDMM_FLOAT16;
  if (code == Float && dtype.bits == 32) return RAGGEDMM_FLOAT32;
  if (code == Int && dtype.bits == 32) return RAGGEDMM_INT32;
  if (code == Int && dtype.bits == 64) return RAGGEDMM_INT64;
  if (code == UInt && dtype.bits == 8) return RAGGEDMM_UINT8;
  if (dtype.code == kDlE4M3) return RAGGEDMM_FLOAT8_E4M3;
  if (dtype.code == kDlE8M0) return RAGGEDMM_FLOAT8_E8M0;
  return 0;
}

[[noreturn]] void refuse(nb::handle tensor, Name name, const char* attribute, const char* expected) {
  const nb::str value(nb::getattr(tensor, attribute));
  throw nb::value_error(
      (name.text() + " has " + attribute + " " + value.c_str() + ", expected " + expected).c_str());
}

// DLPack gives a tensor's address even if its storage has been freed or cut short since.
void require_storage(nb::handle tensor, const nb::dlpack::dltensor& source, Name name) {
  // To ask costs 0.1 us, so a tensor on a GPU is asked only if its address is an offset from null.
  constexpr uintptr_t kPastAnyOffset = uintptr_t{1} << 40;
  if (source.device.device_type == kDlCuda && reinterpret_cast<uintptr_t>(source.data) >= kPastAnyOffset)
    return;
  int64_t last = 0;
  for (int i = 0; i < source.ndim; ++i) {
    if (source.shape[i] == 0) return;
    last += (source.shape[i] - 1) * source.strides[i];
  }
  const int64_t needed =
      (nb::cast<int64_t>(tensor.attr("storage_offset")()) + last + 1) * source.dtype.bits / 8;
  const auto held = nb::cast<int64_t>(tensor.attr("untyped_storage")().attr("nbytes")());
  if (held >= needed) return;
  throw nb::value_error((name.text() + " has a storage of " + std::to_string(held) +
                         " bytes, expected at least " + std::to_string(needed) + ": it was freed or resized")
                            .c_str());
}

nb::dlpack::dltensor borrow(nb::handle tensor, Name name) {
  if (PyObject_TypeCheck(tensor.ptr(), tensor_type) == 0) {
    throw nb::type_error(
        (name.text() + " is " + nb::inst_name(tensor).c_str() + ", expected a Tensor").c_str());
  }
  nb::dlpack::dltensor source;
  if (table->export_borrowed(tensor.ptr(), &source) != 0) {
    const nb::python_error cause;
    if (nb::cast<bool>(tensor.attr("is_meta"))) refuse(tensor, name, "device", "a CPU or a CUDA device");
    const std::string reason = nb::str(cause.value()).c_str();  // its later lines are a C++ stack trace
    throw nb::value_error((name.text() + " cannot be read (" + reason.substr(0, reason.find('\n')) +
                           "), expected a dense CPU or CUDA tensor")
                              .c_str());
  }
  const int32_t device_type = source.device.device_type;
  if (device_type != kDlCpu && device_type != kDlCuda && device_type != kDlPinnedHost) {
    refuse(tensor, name, "device", "a CPU or a CUDA device");
  }
  require_storage(tensor, source, name);
  return source;
}

raggedmm_tensor place_of(const nb::dlpack::dltensor& source) {
  return {.data = static_cast<char*>(source.data) + source.byte_offset,
          .memory = source.device.device_type == kDlCuda ? RAGGEDMM_CUDA : RAGGEDMM_CPU,
          .device = source.device.device_id};
}

}  // namespace

void use_tensor_type(nb::handle type) {
  table = table_of(type);
  while (table != nullptr && table->major_version != 1) table = table->older_version;
  if (table == nullptr || table->export_borrowed == nullptr) {
    throw nb::import_error("this PyTorch has no DLPack C exchange API, expected version 2.10 or later");
  }
  tensor_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
}

raggedmm_tensor place_of(nb::handle tensor, Name name) { return place_of(borrow(tensor, name)); }

raggedmm_tensor view_of(nb::handle tensor, Name name) {
  const nb::dlpack::dltensor source = borrow(tensor, name);
  raggedmm_tensor view = place_of(source);
  view.dtype = dtype_code_of(source.dtype);
  view.rank = source.ndim;
  if (view.dtype == 0) {
    refuse(tensor, name, "dtype",
           "bfloat16, float16 or float32 for values, int32 or int64 for ids and group sizes, and uint8, "
           "float8_e4m3fn or float8_e8m0fnu for codes and scales");
  }
  // The library refuses a higher rank, by its number.
  for (int i = 0; i < source.ndim && i < RAGGEDMM_MAX_RANK; ++i) {
    view.shape[i] = source.shape[i];
    view.strides[i] = source.strides[i] == 0 ? RAGGEDMM_BROADCAST : source.strides[i];
  }
  return view;
}

void* address_of_new(nb::handle tensor) {
  nb::dlpack::dltensor source;
  if (table->export_borrowed(tensor.ptr(), &source) != 0) throw nb::python_error();
  return place_of(source).data;
}

std::string device_text(const raggedmm_tensor& tensor) {
  return tensor.memory == RAGGEDMM_CUDA ? "cuda:" + std::to_string(tensor.device) : "cpu";
}

void* stream_of(const raggedmm_tensor& tensor) {
  void* stream = nullptr;
  if (tensor.memory == RAGGEDMM_CUDA && table->current_stream(kDlCuda, tensor.device, &stream) != 0)
    throw nb::python_error();
  return stream;
}

}  // namespace raggedmm::binding
