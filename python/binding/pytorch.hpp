// What the binding asks of PyTorch, which it does not link. The private names come from
// _bridge/torch_private.py.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <initializer_list>

#include "raggedmm/raggedmm.h"

namespace raggedmm::binding {

// Call it once, before the others.
void use_pytorch(nanobind::handle private_names);

// Whether something records or intercepts this thread's operations.
bool is_traced();
// Whether, beyond that, no autocast or forward-mode gradient could concern a call.
bool is_eager();
bool records_gradients();

// Whether it is no subclass, and its memory holds its values.
bool is_plain(nanobind::handle tensor);
bool requires_grad(nanobind::handle tensor);

// Null, and zero, for a dtype that the library does not know.
nanobind::handle dtype_of(int32_t code);
int32_t code_of(nanobind::handle dtype);

// A dense tensor on the device of `like`, with no memory yet: a plan accepts it.
raggedmm_tensor unallocated(const raggedmm_tensor& like, int32_t dtype, std::initializer_list<int64_t> shape);
// Gives it memory, and returns the owner.
nanobind::object allocate(raggedmm_tensor& tensor);

}  // namespace raggedmm::binding
