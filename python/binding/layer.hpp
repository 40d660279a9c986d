// The experts layer and its routing, for Python. _native.pyi has the signatures.
#pragma once

#include <nanobind/nanobind.h>

namespace raggedmm::binding {

void define_layer(nanobind::module_& module);

}  // namespace raggedmm::binding
