// The C entry points that bring host values to a device.
#include <cstring>
#include <span>

#include "api/status.hpp"
#include "core/tensor_checks.hpp"
#include "raggedmm/raggedmm.h"
#include "runtime/gpu.hpp"

namespace raggedmm {
namespace {

void load_elements(const char* name, const void* data, size_t count, DType dtype,
                   const raggedmm_tensor* tensor, void* stream) {
  const Argument out("out", tensor, 1, 1);
  out.require_dtype({dtype});
  out.require_dense_vector(static_cast<int64_t>(count));
  require_on_a_device(out);
  if (count == 0) return;
  RAGGEDMM_REQUIRE(data != nullptr, "%s is NULL, expected %zu values", name, count);
  const std::span bytes(static_cast<const std::byte*>(data), count * size_of(dtype));
  if (!out.is_on_gpu()) {
    std::memmove(out->data, bytes.data(), bytes.size());
  } else {
    runtime::enqueue_value(bytes, out->data, {out->device, stream});
  }
}

}  // namespace
}  // namespace raggedmm

using raggedmm::status_of;

raggedmm_status raggedmm_load_value_on_device(const void* data, size_t bytes, const raggedmm_tensor* out,
                                              void* stream) {
  return status_of(
      [&] { raggedmm::load_elements("data", data, bytes, raggedmm::DType::kUInt8, out, stream); });
}

raggedmm_status raggedmm_load_data_ptrs_on_device(const void* const* pointers, size_t count,
                                                  const raggedmm_tensor* out, void* stream) {
  return status_of([&] {
    raggedmm::load_elements("pointers", static_cast<const void*>(pointers), count, raggedmm::DType::kInt64,
                            out, stream);
  });
}
