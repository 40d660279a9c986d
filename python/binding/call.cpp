#include "call.hpp"

#include <string>
#include <utility>

#include "core/format.hpp"
#include "pytorch.hpp"

namespace nb = nanobind;

namespace raggedmm::binding {
namespace {

PyTypeObject* quantized_type = nullptr;

constexpr auto kFormatNames = [] {
  std::array<const char*, kFormatCount - 1> names{};
  std::ranges::transform(kFormats.begin() + 1, kFormats.end(), names.begin(), &FormatRow::name);
  return names;
}();

[[noreturn]] void refuse(const char* name, nb::handle value, const std::string& expected) {
  throw nb::value_error(
      (name + std::string(" is ") + nb::repr(value).c_str() + ", expected " + expected).c_str());
}

[[noreturn]] void leave_to_python() { throw nb::type_error("the binding does not take these arguments"); }

int32_t position_of(const char* name, nb::handle value, std::span<const char* const> names,
                    const char* others) {
  for (size_t i = 0; nb::isinstance<nb::str>(value) && i < names.size(); ++i) {
    if (PyUnicode_CompareWithASCIIString(value.ptr(), names[i]) == 0) return static_cast<int32_t>(i);
  }
  std::string all;
  for (const char* each : names) all += (all.empty() ? "('" : "', '") + std::string(each);
  refuse(name, value, others + ("one of " + all) + "')");
}

bool is_quantized(nb::handle value) { return PyObject_TypeCheck(value.ptr(), quantized_type) != 0; }
bool is_true(nb::handle value) { return static_cast<bool>(nb::bool_(value)); }
nb::handle item_of(nb::handle list, int64_t index) { return PyList_GetItem(list.ptr(), index); }

// The library refuses the ranks that this leaves alone.
void transpose(raggedmm_tensor& tensor) {
  const int32_t rank = tensor.rank;
  if (rank < 2 || rank > RAGGEDMM_MAX_RANK) return;
  std::swap(tensor.shape[rank - 2], tensor.shape[rank - 1]);
  std::swap(tensor.strides[rank - 2], tensor.strides[rank - 1]);
}

}  // namespace

void use_quantized_type(nb::handle type) {
  quantized_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
}

Call::Call(nb::handle slots, bool is_unchecked)
    : slots_(slots), is_unchecked_(is_unchecked), looks_for_gradients_(is_unchecked && records_gradients()) {}

nb::handle Call::operator[](Slot slot) const {
  const nb::handle value = PyDict_GetItem(slots_.ptr(), slot.key.ptr());
  return value.is_valid() ? value : nb::handle(Py_None);
}

int32_t Call::flag(Slot slot) {
  const int32_t value = is_true((*this)[slot]) ? 1 : 0;
  sign(value);
  return value;
}

int32_t Call::choice(Slot slot, std::span<const char* const> names, const char* others) {
  if (is_unchecked_ && !nb::isinstance<nb::str>((*this)[slot])) leave_to_python();
  const int32_t position = position_of(slot.name, (*this)[slot], names, others);
  sign(position + 1);
  return position;
}

int32_t Call::format(Slot slot) { return (*this)[slot].is_none() ? 0 : 1 + choice(slot, kFormatNames); }

float Call::positive(Slot slot) const {
  const nb::handle value = (*this)[slot];
  if (value.is_none()) return 0;
  double number = 0;
  if (nb::isinstance<nb::float_>(value) || nb::isinstance<nb::int_>(value)) nb::try_cast(value, number);
  // Anything smaller could round to FP32's zero, which stands for the default.
  if (!(number > 1e-30)) refuse(slot.name, value, "a positive number");
  return static_cast<float>(number);
}

int32_t Call::count(Slot slot) {
  const nb::handle value = (*this)[slot];
  if (value.is_none()) return 0;
  int32_t number = 0;
  if (!PyLong_CheckExact(value.ptr()) || !nb::try_cast(value, number) || number < 1)
    refuse(slot.name, value, "a positive integer under 2^31");
  sign(number);
  return number;
}

raggedmm_tensor Call::read(nb::handle tensor, Name name, bool may_have_gradient) {
  if (is_unchecked_ && !is_plain(tensor)) leave_to_python();
  if (looks_for_gradients_ && may_have_gradient && !needs_gradient_) needs_gradient_ = requires_grad(tensor);
  const raggedmm_tensor view = view_of(tensor, name);
  if (name.index > 0) return view;
  for (const int64_t value :
       {reinterpret_cast<int64_t>(name.base), int64_t{view.device} << 16 | view.memory << 8 | view.dtype,
        view.shape[0], view.shape[1], view.shape[2], view.strides[0], view.strides[1], view.strides[2]}) {
    sign(value);
  }
  return view;
}

const raggedmm_tensor* Call::tensor(Slot slot) {
  return (*this)[slot].is_none() ? nullptr : &required_tensor(slot);
}

const raggedmm_tensor& Call::required_tensor(Slot slot) {
  return *new_array<raggedmm_tensor>(1) = read((*this)[slot], {slot.name});
}

raggedmm_tensor Call::scratch(Slot slot) const {
  if (is_unchecked_ && !is_plain((*this)[slot])) leave_to_python();
  return view_of((*this)[slot], {slot.name});
}

Operand Call::operand(Slot slot, bool is_transposed) {
  const nb::handle value = (*this)[slot];
  const int64_t count = nb::isinstance<nb::list>(value) ? PyList_Size(value.ptr()) : 0;
  sign(count);
  if (const nb::handle first = count > 0 ? item_of(value, 0) : value; is_quantized(first)) {
    // An input gradient's mat_b comes as it is stored. No user's does.
    const bool lies_across =
        is_transposed && !is_unchecked_ && !is_true(nb::getattr(first, "is_transposed"_slot.key));
    return read_quantized(value, count, slot.name, is_transposed && !lies_across, lies_across);
  }
  if (count == 0) return {tensor(slot)};
  auto* tensors = new_array<raggedmm_tensor>(count);
  for (int64_t i = 0; i < count; ++i) tensors[i] = read(item_of(value, i), {slot.name, i});
  return {tensors, count};
}

Operand Call::stack(Slot slot) {
  Operand own = operand(slot);
  if (own.tensors == nullptr || own.rank() != 2) return own;
  const auto stacked = [&](const raggedmm_tensor& matrix) {
    return keep(raggedmm_tensor{matrix.data,
                                matrix.dtype,
                                matrix.memory,
                                matrix.device,
                                matrix.rank + 1,
                                {1, matrix.shape[0], matrix.shape[1]},
                                {1, matrix.strides[0], matrix.strides[1]}});
  };
  own.tensors = stacked(*own.tensors);
  if (own.scales == nullptr) return own;
  raggedmm_scales scales = *own.scales;
  scales.scale = stacked(*scales.scale);
  if (scales.zero_point != nullptr) scales.zero_point = stacked(*scales.zero_point);
  own.scales = keep(scales);
  return own;
}

Operand Call::read_quantized(nb::handle value, int64_t count, const char* name, bool is_transposed,
                             bool lies_across) {
  const int64_t length = std::max<int64_t>(count, 1);
  auto* codes = new_array<raggedmm_tensor>(4 * length);
  raggedmm_tensor* blocks = codes + length;
  raggedmm_tensor* globals = blocks + length;
  raggedmm_tensor* zero_points = globals + length;
  raggedmm_scales& scales = *new_array<raggedmm_scales>(1);
  for (int64_t i = 0; i < length; ++i) {
    const nb::handle each = count > 0 ? item_of(value, i) : value;
    const auto field = [&](Slot slot) { return nb::getattr(each, slot.key); };
    if (!is_quantized(each) || is_true(field("is_transposed"_slot)) != is_transposed ||
        (is_unchecked_ && is_true(field("_cuts_gradient"_slot)))) {
      leave_to_python();
    }
    const nb::object global = field("global_scale"_slot);
    const nb::object zero_point = field("zero_point"_slot);
    const raggedmm_scales own{sizeof own,
                              1 + position_of("format", field("format"_slot), kFormatNames, ""),
                              is_true(field("is_prepared"_slot)) ? 1 : 0,
                              blocks,
                              global.is_none() ? nullptr : globals,
                              int64_t{lies_across},
                              zero_point.is_none() ? nullptr : zero_points};
    if (i > 0 && (own.format != scales.format || own.is_prepared != scales.is_prepared ||
                  own.global_scale != scales.global_scale || own.zero_point != scales.zero_point)) {
      leave_to_python();
    }
    scales = own;

    const int64_t index = count > 0 ? i : -1;
    codes[i] = read(field("data"_slot), {name, index}, false);
    blocks[i] = read(field("scale"_slot), {"scale", index}, false);
    if (!global.is_none()) globals[i] = read(global, {"global_scale", index}, false);
    if (!zero_point.is_none()) zero_points[i] = read(zero_point, {"zero_point", index}, false);
    blocks[i].rank = std::min(blocks[i].rank, codes[i].rank);  // its further sizes are 1
    if (is_transposed) transpose(codes[i]);
  }
  sign(scales.format);
  return {codes, count, &scales};
}

const raggedmm_tensor* Call::sizes(Slot slot, const raggedmm_tensor& rows) {
  const nb::handle value = (*this)[slot];
  if (value.is_none()) return nullptr;
  raggedmm_tensor& view = *new_array<raggedmm_tensor>(1);
  if (!nb::isinstance<nb::list>(value)) {
    view = read(value, {slot.name}, false);
    if (view.memory == RAGGEDMM_CPU && rows.memory == RAGGEDMM_CUDA) view.memory = RAGGEDMM_BY_VALUE;
    return &view;
  }
  const int64_t count = PyList_Size(value.ptr());
  sign(count);
  auto* values = new_array<int64_t>(count);
  for (int64_t i = 0; i < count; ++i) {
    if (!nb::isinstance<nb::int_>(item_of(value, i)) || !nb::try_cast(item_of(value, i), values[i]))
      refuse(slot.name, value, "64-bit integers");
  }
  return &(view = {values, RAGGEDMM_INT64, RAGGEDMM_BY_VALUE, 0, 1, {count}, {1}});
}

const raggedmm_tuning* Call::tuning(Slot slot, std::array<int32_t, 2>* fusions) {
  const nb::handle value = (*this)[slot];
  if (value.is_none()) return nullptr;
  if (is_unchecked_) leave_to_python();
  const nb::object variant = value[0];
  const nb::object knobs = value[1];
  size_t index = 0;
  const auto next = [&] { return nb::cast<int32_t>(knobs[index++]); };
  raggedmm_tuning& tuning = *new_array<raggedmm_tuning>(1);
  tuning = {sizeof tuning, variant.is_none() ? nullptr : nb::cast<const char*>(variant),
            next(),        next(),
            next(),        next(),
            next(),        next(),
            next(),        next()};
  if (fusions != nullptr) *fusions = {next(), next()};
  return &tuning;
}

}  // namespace raggedmm::binding
