// The log behind record_launches.
#pragma once

#include <nanobind/nanobind.h>

namespace raggedmm::binding {

void define_launches(nanobind::module_& module);

}  // namespace raggedmm::binding
