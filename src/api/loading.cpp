// The C entry points that bring host values to a device.
#include <span>

#include "api/status.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/tensor_checks.hpp"

namespace raggedmm {
namespace {

void load_elements(const char* name, const void* data, size_t count, DType dtype,
                   const raggedmm_tensor* tensor, void* stream, Executor& executor) {
  const Argument out("out", tensor, 1, 1);
  out.require_dtype({dtype});
  out.require_dense_vector(static_cast<int64_t>(count));
  require_on_a_device(out);
  if (count == 0) return;
  RAGGEDMM_REQUIRE(data != nullptr, "%s is NULL, expected %zu values", name, count);
  const std::span bytes(static_cast<const std::byte*>(data), count * size_of(dtype));
  executor.run_beside(*tensor, stream);
  executor.add(LoadStep{bytes, out->data});
}

}  // namespace
}  // namespace raggedmm

using namespace raggedmm;

raggedmm_status raggedmm_load_value_on_device(const void* data, size_t bytes, const raggedmm_tensor* out,
                                              void* stream) {
  return run_call(
      [&](Executor& executor) { load_elements("data", data, bytes, DType::kUInt8, out, stream, executor); });
}

raggedmm_status raggedmm_load_data_ptrs_on_device(const void* const* pointers, size_t count,
                                                  const raggedmm_tensor* out, void* stream) {
  return run_call([&](Executor& executor) {
    load_elements("pointers", static_cast<const void*>(pointers), count, DType::kInt64, out, stream,
                  executor);
  });
}
