// What every call of the C interface goes through. It collects the call's steps, and cuts their buffers from
// the caller's workspace. Then it either tells what they need, or has a back end run them. So nothing is
// written unless the whole call can run.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "backends/step.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/tensor_checks.hpp"
#include "validate/workspace.hpp"

namespace raggedmm {

// Which of a product's operands the GPU cannot read in place. For a list, it is the first such matrix.
struct Unreadable {
  std::optional<int32_t> left, right;
};

class Executor {
 public:
  explicit Executor(const Workspace& workspace = {});

  CallMemory& memory() { return memory_; }

  // One of these two comes before any step. The tensor must have been checked.
  void run_beside(const raggedmm_tensor& tensor, void* stream);
  // It also tells the request which GPU that is.
  void run_beside(Request& request, void* stream);
  // Otherwise the workspace has room to be aligned here, because allocators for the CPU align less.
  void expect_aligned_workspace() { slack_ = 0; }

  // Null for none.
  template <class Element>
  Element* new_array(int64_t count) {
    return static_cast<Element*>(allocate(static_cast<double>(count) * sizeof(Element)));
  }
  // With rows that TMA can read, and `parts` of them a group stride apart.
  Matrix new_matrix(int64_t rows, int64_t columns, DType dtype, int32_t parts = 1);
  // Its codes take the place of `memory`, a 16-bit matrix of that size, if that has data.
  QuantizedMatrix new_quantized(int32_t rows, int32_t columns, Format format, const Matrix& memory = {});
  // Group sizes that were passed by value, where the back end can read them.
  GroupSizes on_device(GroupSizes sizes, int32_t groups);

  template <class Own>
  void add(const Own& step) {
    steps_.emplace_back(step);
  }
  // These two give the step its scratch space. A sort also clears counters for the products that follow, and
  // leaves what it can to a router before it.
  void add(SortStep step);
  void add(QuantizeStep step);
  void add(CastStep step);  // it sends the tables of any lists ahead
  // Quantized rows as BF16, but for their global scale. A step that has just quantized them does this too.
  Matrix expand(const QuantizedMatrix& source, const Extents& extents, UsedRows used_rows = {});
  [[nodiscard]] Unreadable multiply(const Request& request);

  // Whether the last step writes only rows, so that a product after it may start on its weights early.
  [[nodiscard]] bool follows_rows() const;

  // `which` is 0 for the plan's copy_a, and 1 for its copy_b. A message says where `dense` a stride must
  // be 1.
  void ask_for_copy(int which, const Argument& tensor, const char* dense);

  [[nodiscard]] raggedmm_plan plan() const;
  void run() const;

 private:
  struct Copy {
    Argument tensor;
    const char* dense;
  };

  // Null unless the last step is one.
  template <class Own>
  Own* last() {
    return steps_.empty() ? nullptr : std::get_if<Own>(&steps_.back());
  }

  void* allocate(double bytes);
  void* load(std::span<const std::byte> bytes);
  Request with_blocks_along_depth(Request request);
  [[nodiscard]] bool joins_previous(const ProductStep& product);
  [[nodiscard]] Unreadable add_gpu_product(const Request& request);
  void add_launch_header(ProductStep& product);
  [[nodiscard]] size_t workspace_bytes() const { return used_bytes_ == 0 ? 0 : slack_ + used_bytes_; }

  CallMemory memory_;
  Steps steps_{&memory_.arena};
  Steps companions_{&memory_.arena};
  bool on_gpu_ = false;
  Stream stream_;
  uintptr_t first_address_;
  size_t used_bytes_ = 0;
  size_t slack_ = RAGGEDMM_WORKSPACE_ALIGNMENT;
  int32_t* tile_counters_ = nullptr;
  int tile_counters_left_ = 0;
  const char* first_variant_ = nullptr;
  std::array<std::optional<Copy>, 2> copies_;
};

// For ask_for_copy.
inline constexpr const char* kDenseCodes =
    "along the reduction, where any but FP8's scales must be dense too, in rows that for prepared floats "
    "start at multiples of 4 bytes";

}  // namespace raggedmm
