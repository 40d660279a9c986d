// What a plain eager call asks of PyTorch. It is asked from here, through Python's C interface, because the
// same steps in Python cost as much as the launch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <initializer_list>

namespace raggedmm::binding {

// Whether the library may take these tensors as they are: nothing traces, intercepts, casts or differentiates
// the call. None counts as plain. The caller has ruled out torch.compile.
bool is_plain_call(std::initializer_list<nanobind::handle> tensors);

// An uninitialised, contiguous tensor on the device of `like`, at a third of the cost of new_empty.
nanobind::object new_vector(nanobind::handle like, int64_t length, nanobind::handle dtype);
nanobind::object new_matrix(nanobind::handle like, int64_t rows, int64_t columns, nanobind::handle dtype);

nanobind::object dtype_of(nanobind::handle tensor);

}  // namespace raggedmm::binding
