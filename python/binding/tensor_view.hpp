// Reads framework tensors through DLPack's C exchange table, which costs no Python call and links no PyTorch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>

#include "raggedmm/raggedmm.h"

namespace raggedmm::binding {

// Names the tensor class whose table to use. Call it once, before the others.
void use_tensor_type(nanobind::handle type);

// An argument's name in messages, with its place if it is in a list.
struct Name {
  const char* base;
  int64_t index = -1;

  [[nodiscard]] std::string text() const {
    return index < 0 ? base : std::string(base) + "[" + std::to_string(index) + "]";
  }
};

// The view is valid while the tensor lives.
raggedmm_tensor view_of(nanobind::handle tensor, Name name);

// Only `data`, `memory` and `device` are set, so the tensor may have any dtype.
raggedmm_tensor place_of(nanobind::handle tensor, Name name);

// Of a tensor that was just allocated, and so needs no check.
void* address_of_new(nanobind::handle tensor);

std::string device_text(const raggedmm_tensor& tensor);

// PyTorch's current one on the tensor's device.
void* stream_of(const raggedmm_tensor& tensor);

}  // namespace raggedmm::binding
