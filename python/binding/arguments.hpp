// Python arguments as the C interface takes them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <string>
#include <vector>

#include "raggedmm/raggedmm.h"
#include "tensor_view.hpp"

namespace raggedmm::binding {

// None, a tensor, or a list of tensors.
class Tensors {
 public:
  Tensors(nanobind::handle object, const char* name) {
    if (nanobind::isinstance<nanobind::list>(object)) {
      list_.reserve(nanobind::len(object));
      for (const nanobind::handle each : nanobind::borrow<nanobind::list>(object))
        list_.push_back(view_of(each, {name, count()}));
    } else if (!object.is_none()) {
      single_ = view_of(object, {name});
    }
  }

  [[nodiscard]] const raggedmm_tensor* get() const {
    if (!list_.empty()) return list_.data();
    return single_.memory == 0 ? nullptr : &single_;
  }
  // Zero unless it is a list.
  [[nodiscard]] int64_t count() const { return static_cast<int64_t>(list_.size()); }

 private:
  raggedmm_tensor single_{};
  std::vector<raggedmm_tensor> list_;
};

// None, or (format, is_prepared, scale, global_scale).
class Scales {
 public:
  explicit Scales(nanobind::handle four)
      : scale_(four.is_none() ? four : nanobind::handle(four[2]), "scale"),
        global_scale_(four.is_none() ? four : nanobind::handle(four[3]), "global_scale") {
    if (four.is_none()) return;
    view_ = {sizeof view_, nanobind::cast<int32_t>(four[0]), nanobind::cast<int32_t>(four[1]), scale_.get(),
             global_scale_.get()};
  }
  Scales(const Scales&) = delete;
  Scales& operator=(const Scales&) = delete;

  [[nodiscard]] const raggedmm_scales* get() const { return view_.struct_size == 0 ? nullptr : &view_; }

 private:
  Tensors scale_, global_scale_;
  raggedmm_scales view_{};
};

// None, a tensor, or a list of integers. A tensor on the CPU is passed by value to `rows` on a GPU.
class Sizes {
 public:
  Sizes(nanobind::handle object, const char* name, const raggedmm_tensor& rows) {
    if (!nanobind::isinstance<nanobind::list>(object)) {
      if (!object.is_none()) view_ = view_of(object, {name});
      if (view_.memory == RAGGEDMM_CPU && rows.memory == RAGGEDMM_CUDA) view_.memory = RAGGEDMM_BY_VALUE;
      return;
    }
    if (!nanobind::try_cast(object, values_)) {
      throw nanobind::value_error(
          (std::string(name) + " is " + nanobind::repr(object).c_str() + ", expected 64-bit integers")
              .c_str());
    }
    view_ = {.data = values_.data(),
             .dtype = RAGGEDMM_INT64,
             .memory = RAGGEDMM_BY_VALUE,
             .rank = 1,
             .shape = {static_cast<int64_t>(values_.size())},
             .strides = {1}};
  }

  [[nodiscard]] const raggedmm_tensor* get() const { return view_.memory == 0 ? nullptr : &view_; }

 private:
  std::vector<int64_t> values_;
  raggedmm_tensor view_{};
};

// `knobs` lists the integer fields of raggedmm_tuning, in order.
inline raggedmm_tuning tuning_of(nanobind::handle variant, nanobind::handle knobs) {
  raggedmm_tuning tuning{.struct_size = sizeof tuning};
  if (!variant.is_none()) tuning.variant = nanobind::cast<const char*>(variant);
  if (knobs.is_none()) return tuning;
  size_t index = 0;
  for (int32_t* field :
       {&tuning.max_sms, &tuning.schedule, &tuning.band, &tuning.l2_promotion_a, &tuning.l2_promotion_b,
        &tuning.eviction_a, &tuning.eviction_b, &tuning.eviction_out}) {
    *field = nanobind::cast<int32_t>(knobs[index++]);
  }
  return tuning;
}

}  // namespace raggedmm::binding
