// The binding of the functions that make and rearrange quantized tensors.
#pragma once

#include <nanobind/nanobind.h>

namespace raggedmm::binding {

void define_quantize(nanobind::module_& module);

}  // namespace raggedmm::binding
