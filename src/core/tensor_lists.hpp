// Lists of tensors: their tables, and the checks that concern a whole list.
//
// Tables lie in buffers that each thread keeps and reuses, so a warm call allocates nothing. A table is valid
// until its thread builds the next one of the same kind.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/problem.hpp"
#include "core/tensor_checks.hpp"

namespace raggedmm {

// A caller's array of matrices, each checked as it is taken.
class TensorList {
 public:
  TensorList(const char* name, const raggedmm_tensor* tensors, int64_t count);

  [[nodiscard]] int32_t size() const { return count_; }
  [[nodiscard]] Argument operator[](int32_t index) const { return {name_, &tensors_[index], 2, 2, index}; }

 private:
  const char* name_;
  const raggedmm_tensor* tensors_;
  int32_t count_;
};

enum class Table : uint8_t { kLeft, kRight, kOut };

// Empty buffers to fill.
std::vector<ListedMatrix>& new_table(Table which);
std::vector<ListedShape>& new_shape_table();

// Outputs sorted by address, so that overlaps among n tensors are found in n log n steps. One at a time on a
// thread.
class Outputs {
 public:
  Outputs();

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
  static std::vector<Entry>& thread_entries();

  std::vector<Entry>& entries_;
};

}  // namespace raggedmm
