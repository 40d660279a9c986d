// A call from Python: a dict with an entry for each of its slots, read by name into the C interface's types.
// An entry that is missing counts as None.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <span>

#include "raggedmm/raggedmm.h"
#include "tensor_view.hpp"

namespace raggedmm::binding {

struct Slot {
  const char* name;
  nanobind::handle key;
};

template <size_t kSize>
struct Literal {
  constexpr Literal(const char (&own)[kSize]) { std::ranges::copy(own, text.begin()); }  // NOLINT
  std::array<char, kSize> text{};
};

// "x"_slot interns its key once.
template <Literal kName>
Slot operator""_slot() {
  static const nanobind::handle key = PyUnicode_InternFromString(kName.text.data());
  return {kName.text.data(), key};
}

// One tensor or a list, with its scales if it is quantized.
struct Operand {
  const raggedmm_tensor* tensors = nullptr;
  int64_t count = 0;  // zero unless it is a list
  const raggedmm_scales* scales = nullptr;

  [[nodiscard]] int32_t rank() const { return count > 0 ? 3 : tensors->rank; }
  // From the last.
  [[nodiscard]] int64_t extent(int from_last) const {
    return tensors == nullptr
               ? 0
               : tensors->shape[std::clamp(tensors->rank - from_last, 0, RAGGEDMM_MAX_RANK - 1)];
  }
};

// What it returns lives as long as it does.
class Call {
 public:
  // An unchecked call comes straight from the user. Whatever Python must handle first then throws.
  explicit Call(nanobind::handle slots, bool is_unchecked = false);

  [[nodiscard]] nanobind::handle operator[](Slot slot) const;
  int32_t flag(Slot slot);
  // The value's position among the names.
  int32_t choice(Slot slot, std::span<const char* const> names, const char* others = "");
  // Zero for None, in these three.
  int32_t format(Slot slot);
  [[nodiscard]] float positive(Slot slot) const;
  int32_t count(Slot slot);  // a positive one

  const raggedmm_tensor* tensor(Slot slot);
  const raggedmm_tensor& required_tensor(Slot slot);
  // One that bears on no plan and on no gradient.
  [[nodiscard]] raggedmm_tensor scratch(Slot slot) const;
  // A QuantizedTensor must be transposed if and only if its reduction is to come before its last dimension.
  Operand operand(Slot slot, bool is_transposed = false);
  // The same, but one matrix counts as a stack of one.
  Operand stack(Slot slot);
  // A tensor or a list of integers. One on the CPU is passed by value to `rows` on a GPU.
  const raggedmm_tensor* sizes(Slot slot, const raggedmm_tensor& rows);
  // From a pair of a variant and the knobs that _bridge/tuning.py lists. The last two go to `fusions`.
  const raggedmm_tuning* tuning(Slot slot, std::array<int32_t, 2>* fusions = nullptr);

  template <class Struct>
  const Struct* keep(const Struct& value) {
    return &(*new_array<Struct>(1) = value);
  }

  // For an unchecked call: whether autograd must record one of the tensors that were read.
  [[nodiscard]] bool needs_gradient() const { return needs_gradient_; }
  // A hash of what has been read, but for addresses and the later tensors of lists.
  [[nodiscard]] uint64_t signature() const { return signature_ + (needs_gradient_ ? 1 : 0); }
  void sign(int64_t value) { signature_ = std::rotl((signature_ ^ value) * 0x9E3779B97F4A7C15, 29); }

 private:
  template <class Element>
  Element* new_array(size_t count) {
    return std::pmr::polymorphic_allocator<Element>(&arena_).allocate(count);
  }
  raggedmm_tensor read(nanobind::handle tensor, Name name, bool may_have_gradient = true);
  Operand read_quantized(nanobind::handle value, int64_t count, const char* name, bool is_transposed,
                         bool lies_across);

  nanobind::handle slots_;
  bool is_unchecked_;
  bool looks_for_gradients_;
  bool needs_gradient_ = false;
  uint64_t signature_ = 1;
  std::array<std::byte, 8192> bytes_;
  std::pmr::monotonic_buffer_resource arena_{&bytes_, sizeof bytes_};
};

// Makes the type known to Call::operand.
void use_quantized_type(nanobind::handle type);

}  // namespace raggedmm::binding
