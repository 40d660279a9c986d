// Checks on one or two of the caller's tensors. Each throws a Failure that names the argument.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <tuple>

#include "core/dtype.hpp"
#include "core/tensor_fields.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/memory.hpp"

namespace raggedmm {

// A tensor that is known to be well formed, with the name that messages give it.
class Argument {
 public:
  // Checks the rank, the enum values, the extents, the strides and the address. `index` is its place in a
  // list.
  Argument(const char* name, const raggedmm_tensor* tensor, int min_rank, int max_rank, int32_t index = -1);

  // A later matrix of this one's list, if it differs only in a plainly good address. Most do, and need no
  // further check.
  [[nodiscard]] std::optional<Argument> twin(const raggedmm_tensor* other, int32_t index) const {
    const auto fields = [](const raggedmm_tensor& own) {
      return std::tie(own.dtype, own.memory, own.device, own.rank, own.shape[0], own.shape[1], own.strides[0],
                      own.strides[1]);
    };
    const auto address = reinterpret_cast<uintptr_t>(other->data);
    constexpr int64_t kFar = int64_t{1} << 57;
    if (fields(*other) != fields(*tensor_) || bytes_spanned_ == 0 ||
        std::max({bytes_spanned_, stride(0), stride(1)}) >= kFar || address == 0 ||
        address % sizeof(int64_t) != 0 || address >= kFar) {
      return std::nullopt;
    }
    Argument same = *this;
    same.tensor_ = other;
    same.index_ = index;
    return same;
  }

  [[nodiscard]] const raggedmm_tensor* operator->() const { return tensor_; }
  [[nodiscard]] void* data() const { return address_of(*tensor_); }
  // False only in a plan.
  [[nodiscard]] bool has_memory() const { return data() == tensor_->data; }
  [[nodiscard]] DType dtype() const { return static_cast<DType>(tensor_->dtype); }
  [[nodiscard]] bool is_on_gpu() const { return raggedmm::is_on_gpu(*tensor_); }
  // Negative dimensions count from the last, as in Python.
  [[nodiscard]] int32_t extent(int dimension) const {
    return static_cast<int32_t>(tensor_->shape[resolve(dimension)]);
  }
  [[nodiscard]] int64_t stride(int dimension) const { return stride_of(*tensor_, resolve(dimension)); }
  [[nodiscard]] bool is_column_major() const { return stride(-2) == 1 && stride(-1) != 1; }

  // The addresses that it spans.
  [[nodiscard]] uintptr_t begin() const { return reinterpret_cast<uintptr_t>(tensor_->data); }
  [[nodiscard]] uintptr_t end() const { return begin() + bytes_spanned_; }

  void require_dtype(std::initializer_list<DType> accepted) const;
  void require_shape(std::initializer_list<int64_t> expected) const;
  void require_dense_vector(int64_t length) const;
  void require_device_of(const Argument& other) const;
  // For an output: no two of its elements share an address, and none lies in `other`.
  void require_distinct_elements() const;
  void require_apart_from(const Argument& other) const;

  using Text = std::array<char, 96>;
  [[nodiscard]] Text name() const;
  [[nodiscard]] Text shape_text() const;
  [[nodiscard]] Text strides_text() const;
  [[nodiscard]] Text device_text() const;

 private:
  [[nodiscard]] int resolve(int dimension) const {
    return std::clamp(dimension < 0 ? dimension + tensor_->rank : dimension, 0, RAGGEDMM_MAX_RANK - 1);
  }
  [[nodiscard]] int64_t bytes_spanned_within(int64_t pitch) const;

  const char* name_;
  int32_t index_;
  const raggedmm_tensor* tensor_;
  int64_t bytes_spanned_ = 0;  // from the first element to past the last; zero if there is none yet
};

void require_on_a_device(const Argument& tensor);
void require_operand(const Argument& a);
void require_matching_operands(const Argument& a, const Argument& b);
// `what` is "groups" or "experts".
void require_group_count(int32_t count, const char* what = "groups");

}  // namespace raggedmm
