// A call's memory: the caller's workspace, with how much of it lies before the call's own tensors, and an
// arena.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "validate/arena.hpp"
#include "validate/tensor_checks.hpp"

namespace raggedmm {

class Workspace {
 public:
  Workspace() = default;
  Workspace(void* data, size_t bytes) : data_(data), bytes_(bytes) {}

  [[nodiscard]] void* data() const { return data_; }

  // Each of the call's tensors must pass through here.
  void note(const Argument& tensor) {
    if (tensor.end() > begin() && tensor.end() != tensor.begin() &&
        (!nearest_ || tensor.begin() < nearest_->begin())) {
      nearest_ = tensor;
    }
  }

  // The rest of a larger one is not touched, and so may hold tensors.
  void require(size_t bytes, size_t alignment) const;

 private:
  [[nodiscard]] uintptr_t begin() const { return reinterpret_cast<uintptr_t>(data_); }

  void* data_ = nullptr;
  size_t bytes_ = 0;
  std::optional<Argument> nearest_;  // the first tensor that ends past its start
};

struct CallMemory {
  explicit CallMemory(const Workspace& given = {}) : workspace(given) {}

  Workspace workspace;
  Arena arena;
};

}  // namespace raggedmm
