// Lists of tensors: their tables, and the checks that concern a whole list.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/problem.hpp"
#include "validate/tensor_checks.hpp"
#include "validate/workspace.hpp"

namespace raggedmm {

// A caller's array of matrices, each checked as it is taken.
class TensorList {
 public:
  TensorList(const char* name, const raggedmm_tensor* tensors, int64_t count);

  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] int32_t size() const { return count_; }
  [[nodiscard]] Argument operator[](int32_t index) const { return {name_, &tensors_[index], 2, 2, index}; }
  [[nodiscard]] std::span<const raggedmm_tensor> unchecked() const {
    return {tensors_, static_cast<size_t>(count_)};
  }

 private:
  const char* name_;
  const raggedmm_tensor* tensors_;
  int32_t count_;
};

inline Matrix matrix_of(const Argument& tensor) {
  return {tensor.data(), tensor->rank == 3 ? tensor.stride(0) : 0, tensor.stride(-2), tensor.stride(-1)};
}

inline ListedMatrix listed_matrix_of(const Argument& tensor) {
  return {tensor.data(), tensor.stride(0), tensor.stride(1)};
}

// One tensor, or a list that stands for a 3-D one.
class Stack {
 public:
  Stack(const char* name, const raggedmm_tensor* tensors, int64_t count, int min_rank = 2)
      : list_(name, tensors, count), first_(count == 0 ? Argument(name, tensors, min_rank, 3) : list_[0]) {}

  [[nodiscard]] const char* name() const { return list_.name(); }
  [[nodiscard]] bool is_list() const { return list_.size() > 0; }
  [[nodiscard]] int rank() const { return is_list() ? 3 : first_->rank; }
  [[nodiscard]] int32_t groups() const { return is_list() ? list_.size() : first_.extent(0); }
  [[nodiscard]] const Argument& first() const { return first_; }
  [[nodiscard]] Argument operator[](int32_t index) const { return is_list() ? list_[index] : first_; }

  template <class Visitor>
  void for_each(const Visitor& visit) const {
    visit(first_);
    for (int32_t i = 1; i < list_.size(); ++i) {
      const std::optional<Argument> twin = first_.twin(&list_.unchecked()[i], i);
      visit(twin ? *twin : list_[i]);
    }
  }

  // That a list's tensors are all like the first.
  void require_alike() const;

  // A list must be alike, and gets a table in the arena.
  [[nodiscard]] Matrix matrix(Arena& arena, bool transposed, int32_t first_row = 0) const;

 private:
  TensorList list_;
  Argument first_;
};

// Outputs sorted by address, so that overlaps among n tensors are found in n log n steps. The workspace
// learns of every tensor, input or output.
class Outputs {
 public:
  explicit Outputs(CallMemory& memory) : workspace_(memory.workspace), entries_(&memory.arena) {}

  void add(const Argument& output);
  // After the last add.
  void require_apart_from_each_other();
  void require_apart_from(const Argument& input) const;

 private:
  struct Entry {
    Argument tensor;
    uintptr_t reach;  // the furthest end of this one and of all before it
  };

  static void require_apart(const Argument& tensor, std::span<const Entry> starting_before_its_end);

  Workspace& workspace_;
  std::pmr::vector<Entry> entries_;
};

// A call's outputs, and those of its inputs that are met before all outputs are known.
class Accesses {
 public:
  explicit Accesses(CallMemory& memory) : outputs_(memory), inputs_(&memory.arena) {
    constexpr size_t kUsualInputs = 8;
    inputs_.reserve(kUsualInputs);
  }

  Outputs& outputs() { return outputs_; }

  // These return their argument.
  Argument read(const Argument& input) { return inputs_.emplace_back(input); }
  std::optional<Argument> read(const std::optional<Argument>& input) {
    if (input) inputs_.push_back(*input);
    return input;
  }
  Argument write(const Argument& output) {
    outputs_.add(output);
    return output;
  }

  void require_apart() {
    outputs_.require_apart_from_each_other();
    for (const Argument& input : inputs_) outputs_.require_apart_from(input);
  }

 private:
  Outputs outputs_;
  std::pmr::vector<Argument> inputs_;
};

}  // namespace raggedmm
