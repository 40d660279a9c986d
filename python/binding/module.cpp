// The Python binding: it fills the C structs on the stack.
#include "module.hpp"

#include <cstdint>

#include "library.hpp"

namespace nb = nanobind;

namespace raggedmm::binding {
namespace {

bool is_observed(const nb::list& tensors) {
  if (is_traced()) return true;
  for (const nb::handle tensor : tensors) {  // NOLINT(readability-use-anyofallof): it is no range
    if (!is_plain(tensor) || nb::cast<bool>(tensor.attr("is_meta"))) return true;
  }
  return false;
}

const char* backend(int32_t device) {
  const char* name = nullptr;
  call_unlocked([&] { return raggedmm_backend(device, &name); });
  return name;
}

}  // namespace
}  // namespace raggedmm::binding

NB_MODULE(_native, module) {
  using namespace raggedmm::binding;
  main_thread =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  module.def("use_pytorch", &use_pytorch);
  module.def("is_observed", &is_observed);
  module.def("check_memory", [](nb::handle tensor, const char* name) { place_of(tensor, {name}); });
  module.def("raise_device_errors", [] { call_unlocked(raggedmm_check_device_errors); });
  module.def("backend", &backend);
  module.def("version", &raggedmm_version);
  define_launches(module);
  define_layer(module);
  define_loading(module);
  define_product(module);
  define_quantize(module);
  define_route(module);
  define_tables(module);
}
