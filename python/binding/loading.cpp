// The calls that bring host values to a device.
#include <vector>

#include "library.hpp"
#include "module.hpp"

namespace nb = nanobind;

namespace raggedmm::binding {
namespace {

void load_value(const nb::bytes& data, nb::handle out) {
  const raggedmm_tensor view = view_of(out, {"out"});
  call_unlocked(raggedmm_load_value_on_device, data.data(), data.size(), &view, stream_of(view));
}

nb::object load_data_ptrs(const nb::list& tensors) {
  raggedmm_tensor out = unallocated(place_of(tensors[0], {"tensors", 0}), RAGGEDMM_INT64,
                                    {static_cast<int64_t>(tensors.size())});
  std::vector<const void*> pointers;
  pointers.reserve(tensors.size());
  for (const nb::handle tensor : tensors) {
    const Name name{"tensors", static_cast<int64_t>(pointers.size())};
    const raggedmm_tensor place = place_of(tensor, name);
    if (place.memory != out.memory || (place.memory == RAGGEDMM_CUDA && place.device != out.device)) {
      throw nb::value_error((name.text() + " is on " + device_text(place) + ", expected " + device_text(out) +
                             ", where tensors[0] is")
                                .c_str());
    }
    pointers.push_back(place.data);
  }
  nb::object result = allocate(out);
  call_unlocked(raggedmm_load_data_ptrs_on_device, pointers.data(), pointers.size(), &out, stream_of(out));
  return result;
}

}  // namespace

void define_loading(nb::module_& module) {
  module.def("load_value", &load_value);
  module.def("load_data_ptrs", &load_data_ptrs);
}

}  // namespace raggedmm::binding
