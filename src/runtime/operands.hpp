// How TMA sees a problem's tensors: which of them it can reach, and through what maps. No CUDA is needed
// here.
#pragma once

#include <cstdint>
#include <optional>

#include "core/problem.hpp"
#include "core/tensor_map.hpp"
#include "sm90/geometry.hpp"
#include "sm90/params.hpp"

namespace raggedmm::runtime {

// `left` or `right`, in terms that serve both: its lines are the rows of `left`, or the columns of `right`.
class Operand {
 public:
  static Operand left_of(const Problem& problem);
  static Operand right_of(const Problem& problem);

  // The way in which TMA can read it, if there is one.
  [[nodiscard]] std::optional<sm90::Major> major() const;
  [[nodiscard]] TensorMapSpec map_spec(sm90::Major major, int box_lines) const;

 private:
  Operand(const Problem& problem, const Matrix& lines_by_depth, int64_t lines, bool has_slabs,
          bool lines_are_split);

  [[nodiscard]] bool is_readable_as(sm90::Major major) const;

  Matrix matrix_;  // a row for each line
  DType dtype_;
  int64_t lines_, depth_, slabs_;
  bool lines_are_split_, depth_is_split_, is_read_;
};

sm90::StorePath store_path_of(const Problem& problem);

// For any path but kScatter.
TensorMapSpec out_map_spec(const Problem& problem, int box_rows);

}  // namespace raggedmm::runtime
