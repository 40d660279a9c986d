#include "validate/tensor_checks.hpp"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <span>
#include <string>

#include "core/failure.hpp"
#include "core/problem.hpp"

namespace raggedmm {
namespace {

Argument::Text list_text(std::span<const int64_t> values) {
  std::string items;
  for (const int64_t value : values) items += (items.empty() ? "" : ", ") + std::to_string(value);
  Argument::Text text{};
  std::snprintf(text.data(), text.size(), "[%s]", items.c_str());
  return text;
}

std::string choice_text(std::initializer_list<DType> dtypes) {
  std::string text;
  for (const DType dtype : dtypes) {
    if (!text.ends_with(std::string(" ") + name_of(dtype))) text += std::string(" or ") + name_of(dtype);
  }
  return text.substr(4);
}

std::span<const int64_t> shape_of(const raggedmm_tensor& tensor) {
  return std::span(tensor.shape).first(tensor.rank);
}

std::span<const int64_t> strides_of(const raggedmm_tensor& tensor) {
  return std::span(tensor.strides).first(tensor.rank);
}

bool lacks_strides(const raggedmm_tensor& tensor) {
  return std::ranges::all_of(strides_of(tensor), [](int64_t stride) { return stride == 0; }) &&
         std::ranges::any_of(shape_of(tensor), [](int64_t extent) { return extent > 1; });
}

}  // namespace

Argument::Argument(const char* base_name, const raggedmm_tensor* tensor, int min_rank, int max_rank,
                   int32_t index)
    : name_(base_name), index_(index), tensor_(tensor) {
  RAGGEDMM_REQUIRE(tensor != nullptr, "%s is NULL, expected a tensor", name().data());
  RAGGEDMM_REQUIRE(tensor->rank >= min_rank && tensor->rank <= max_rank,
                   "%s has %d dimensions, expected %d%s", name().data(), tensor->rank, min_rank,
                   min_rank == max_rank
                       ? ""
                       : ((max_rank - min_rank > 1 ? " to " : " or ") + std::to_string(max_rank)).c_str());
  RAGGEDMM_REQUIRE(name_of(dtype()) != nullptr, "%s has dtype %d, expected a raggedmm_dtype", name().data(),
                   tensor->dtype);
  RAGGEDMM_REQUIRE(tensor->memory >= RAGGEDMM_CPU && tensor->memory <= RAGGEDMM_BY_VALUE,
                   "%s has memory %d, expected a raggedmm_memory", name().data(), tensor->memory);
  for (const int64_t extent : shape_of(*tensor)) {
    RAGGEDMM_REQUIRE(extent >= 0 && extent <= kMaxExtent,
                     "%s has shape %s, expected sizes from 0 to %" PRId64, name().data(), shape_text().data(),
                     kMaxExtent);
  }

  // Strides that no element uses still enter sums of addresses, so they too must not overflow.
  const int element_bytes = size_of(dtype());
  int64_t reach = element_bytes;
  for (int i = 0; i < tensor->rank; ++i) {
    int64_t own = 0;
    const bool overflows =
        __builtin_mul_overflow(stride(i), std::max<int64_t>(extent(i) - 1, 1) * element_bytes, &own) ||
        __builtin_add_overflow(reach, own, &reach);
    RAGGEDMM_REQUIRE(stride(i) >= 0 && !overflows,
                     "%s has strides %s, expected strides that are not negative and span under 2^63 bytes",
                     name().data(), strides_text().data());
  }
  RAGGEDMM_REQUIRE(begin() <= static_cast<uintptr_t>(INT64_MAX - reach),
                   "%s has address %p and strides %s, expected it to end below 2^63", name().data(),
                   tensor->data, strides_text().data());
  if (std::ranges::count(shape_of(*tensor), 0) > 0) return;  // nothing will be read through an empty tensor

  RAGGEDMM_REQUIRE(!lacks_strides(*tensor),
                   "%s has shape %s and strides that are all zero, expected its strides in elements, or "
                   "RAGGEDMM_BROADCAST to repeat one element",
                   name().data(), shape_text().data());
  if (!has_memory()) return;

  bytes_spanned_ = element_bytes;
  for (int i = 0; i < tensor->rank; ++i) bytes_spanned_ += stride(i) * (extent(i) - 1) * element_bytes;
  RAGGEDMM_REQUIRE(tensor->data != nullptr && begin() % element_bytes == 0,
                   "%s has address %p, expected one that is not NULL and is a multiple of %d", name().data(),
                   tensor->data, element_bytes);
}

void Argument::require_dtype(std::initializer_list<DType> accepted) const {
  RAGGEDMM_REQUIRE(std::ranges::count(accepted, dtype()) > 0, "%s has dtype %s, expected %s", name().data(),
                   name_of(dtype()), choice_text(accepted).c_str());
}

void Argument::require_shape(std::initializer_list<int64_t> expected) const {
  RAGGEDMM_REQUIRE(std::ranges::equal(shape_of(*tensor_), expected), "%s has shape %s, expected %s",
                   name().data(), shape_text().data(), list_text(expected).data());
}

void Argument::require_dense_vector(int64_t length) const {
  require_shape({length});
  RAGGEDMM_REQUIRE(length <= 1 || stride(0) == 1, "%s has strides %s, expected [1]", name().data(),
                   strides_text().data());
}

void Argument::require_device_of(const Argument& other) const {
  RAGGEDMM_REQUIRE(tensor_->memory == other->memory &&
                       (tensor_->memory != RAGGEDMM_CUDA || tensor_->device == other->device),
                   "%s is on %s, expected %s, where %s is", name().data(), device_text().data(),
                   other.device_text().data(), other.name().data());
}

void Argument::require_distinct_elements() const {
  if (bytes_spanned_ == 0) return;
  // Each dimension must step over everything that the dimensions of smaller stride reach.
  for (int i = 0; i < tensor_->rank; ++i) {
    int64_t inner_reach = 0;
    for (int j = 0; j < tensor_->rank; ++j) {
      if (j != i && stride(j) <= stride(i)) inner_reach += stride(j) * (extent(j) - 1);
    }
    RAGGEDMM_REQUIRE(extent(i) == 1 || stride(i) > inner_reach,
                     "%s has shape %s and strides %s, expected strides under which no elements overlap",
                     name().data(), shape_text().data(), strides_text().data());
  }
}

void Argument::require_apart_from(const Argument& other) const {
  if (bytes_spanned_ == 0 || other.bytes_spanned_ == 0 || tensor_->memory != other->memory) return;
  const auto gap = static_cast<int64_t>(other.begin() - begin());
  if (gap >= bytes_spanned_ || gap <= -other.bytes_spanned_) return;
  // Column slices of one buffer interleave without touching: they take different parts of every pitch.
  for (int i = 0; i < tensor_->rank; ++i) {
    if (extent(i) == 1 || stride(i) == 0) continue;
    const int64_t pitch = stride(i) * size_of(dtype());
    const int64_t shift = gap % pitch + (gap % pitch < 0 ? pitch : 0);
    if (shift >= bytes_spanned_within(pitch) && other.bytes_spanned_within(pitch) <= pitch - shift) return;
  }
  fail(RAGGEDMM_INVALID_ARGUMENT, "%s at %p overlaps %s at %p, expected separate memory", name().data(),
       tensor_->data, other.name().data(), other->data);
}

// The bytes that the tensor spans, if addresses a whole number of pitches apart count as one.
int64_t Argument::bytes_spanned_within(int64_t pitch) const {
  int64_t bytes = size_of(dtype());
  for (int i = 0; i < tensor_->rank; ++i) {
    if (extent(i) > 1) bytes += stride(i) * size_of(dtype()) % pitch * (extent(i) - 1);
  }
  return bytes;
}

Argument::Text Argument::name() const {
  Text text{};
  if (index_ < 0) {
    std::snprintf(text.data(), text.size(), "%s", name_);
  } else {
    std::snprintf(text.data(), text.size(), "%s[%d]", name_, index_);
  }
  return text;
}

Argument::Text Argument::shape_text() const { return list_text(shape_of(*tensor_)); }

Argument::Text Argument::strides_text() const {
  const std::array strides = {stride(0), stride(1), stride(2)};
  return list_text(std::span(strides).first(tensor_->rank));
}

Argument::Text Argument::device_text() const {
  if (tensor_->memory == RAGGEDMM_CPU) return {"cpu"};
  if (tensor_->memory == RAGGEDMM_BY_VALUE) return {"the host, by value"};
  Text text{};
  std::snprintf(text.data(), text.size(), "cuda:%d", tensor_->device);
  return text;
}

void require_on_a_device(const Argument& tensor) {
  RAGGEDMM_REQUIRE(tensor->memory != RAGGEDMM_BY_VALUE, "%s is on %s, expected a CPU or a CUDA device",
                   tensor.name().data(), tensor.device_text().data());
}

void require_operand(const Argument& a) {
  a.require_dtype({DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  require_on_a_device(a);
}

void require_matching_operands(const Argument& a, const Argument& b) {
  b.require_dtype({a.dtype()});
  b.require_device_of(a);
  const auto require_match = [&](int32_t extent, int32_t expected, const char* of_what) {
    RAGGEDMM_REQUIRE(extent == expected, "%s has shape %s, expected %d %s to match %s of shape %s",
                     b.name().data(), b.shape_text().data(), expected, of_what, a.name().data(),
                     a.shape_text().data());
  };
  require_match(b.extent(-2), a.extent(-1), "rows");
  if (a->rank == 3 && b->rank == 3) require_match(b.extent(0), a.extent(0), "groups");
}

void require_group_count(int32_t count, const char* what) {
  RAGGEDMM_REQUIRE(count <= kMaxGroups, "there are %d %s, expected at most %d", count, what, kMaxGroups);
}

}  // namespace raggedmm
