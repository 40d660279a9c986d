// Reads framework tensors through DLPack's C exchange table, which costs no Python call and links no PyTorch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "raggedmm/raggedmm.h"

namespace raggedmm::binding {

// Names the tensor class whose table to use. Call it once, before the others.
void use_tensor_type(nanobind::handle type);

// The view is valid while the tensor lives. `name` is the argument's, for messages.
raggedmm_tensor view_of(nanobind::handle tensor, const char* name);

void* current_stream(int32_t device);

}  // namespace raggedmm::binding
