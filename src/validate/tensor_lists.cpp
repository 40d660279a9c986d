#include "validate/tensor_lists.hpp"

#include <algorithm>
#include <cinttypes>

#include "core/failure.hpp"

namespace raggedmm {

TensorList::TensorList(const char* name, const raggedmm_tensor* tensors, int64_t count)
    : name_(name), tensors_(tensors), count_(static_cast<int32_t>(count)) {
  RAGGEDMM_REQUIRE(count >= 0 && count <= kMaxGroups, "%s has %" PRId64 " tensors, expected 0 to %d", name,
                   count, kMaxGroups);
  RAGGEDMM_REQUIRE(tensors != nullptr || count == 0, "%s is NULL, expected %d tensors", name, count_);
}

void Stack::require_alike() const {
  if (!is_list()) return;
  for (int32_t i = 1; i < list_.size(); ++i) {
    if (first_.twin(&list_.unchecked()[i], i)) continue;
    const Argument each = list_[i];
    each.require_shape({first_.extent(0), first_.extent(1)});
    each.require_dtype({first_.dtype()});
    each.require_device_of(first_);
  }
}

Matrix Stack::matrix(Arena& arena, bool transposed, int32_t first_row) const {
  const auto arranged = [&](Matrix matrix) {
    matrix = matrix.moved(first_.dtype(), first_row, 0);
    return transposed ? matrix.transposed() : matrix;
  };
  if (!is_list()) return arranged(matrix_of(first_));
  const auto table = arena.new_array<ListedMatrix>(list_.size());
  std::ranges::transform(list_.unchecked(), table.begin(), [&](const raggedmm_tensor& each) {
    const Matrix own = arranged({address_of(each), 0, stride_of(each, 0), stride_of(each, 1)});
    return ListedMatrix{own.data, own.row_stride, own.column_stride};
  });
  return {.list = table.data()};
}

void Outputs::add(const Argument& output) {
  output.require_distinct_elements();
  workspace_.note(output);
  if (output.end() != output.begin()) entries_.push_back({output, output.end()});
}

void Outputs::require_apart_from_each_other() {
  std::ranges::sort(entries_, {}, [](const Entry& entry) { return entry.tensor.begin(); });
  for (size_t i = 1; i < entries_.size(); ++i) {
    entries_[i].reach = std::max(entries_[i].reach, entries_[i - 1].reach);
    require_apart(entries_[i].tensor, std::span(entries_).first(i));
  }
}

void Outputs::require_apart_from(const Argument& input) const {
  workspace_.note(input);
  const auto past = std::ranges::partition_point(
      entries_, [&](const Entry& entry) { return entry.tensor.begin() < input.end(); });
  require_apart(input, {entries_.begin(), past});
}

void Outputs::require_apart(const Argument& tensor, std::span<const Entry> starting_before_its_end) {
  for (size_t i = starting_before_its_end.size();
       i > 0 && starting_before_its_end[i - 1].reach > tensor.begin(); --i) {
    starting_before_its_end[i - 1].tensor.require_apart_from(tensor);
  }
}

}  // namespace raggedmm
