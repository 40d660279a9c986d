// Each file of the binding adds its own functions to the module.
#pragma once

#include <nanobind/nanobind.h>

namespace raggedmm::binding {

void define_launches(nanobind::module_& module);
void define_layer(nanobind::module_& module);
void define_loading(nanobind::module_& module);
void define_product(nanobind::module_& module);
void define_quantize(nanobind::module_& module);
void define_route(nanobind::module_& module);
void define_tables(nanobind::module_& module);

}  // namespace raggedmm::binding
