// The C entry points that make and rearrange quantized tensors.
#include "validate/quantize.hpp"

#include "api/status.hpp"
#include "raggedmm/raggedmm.h"

namespace raggedmm::quantized {
namespace {

// Making the step has checked `place`.
template <class Own>
void add(const Own& step, const raggedmm_tensor* place, void* stream, Executor& executor) {
  executor.run_beside(*place, stream);
  executor.add(step);
}

void describe_quantize(const raggedmm_quantize_args& args, Executor& executor) {
  add(quantize_step(args, executor.memory()), args.values, args.stream, executor);
}

}  // namespace
}  // namespace raggedmm::quantized

using namespace raggedmm;
using namespace raggedmm::quantized;

raggedmm_status raggedmm_quantize_plan(const raggedmm_quantize_args* args, raggedmm_plan* plan) {
  return plan_call(args, plan, describe_quantize);
}

raggedmm_status raggedmm_quantize(const raggedmm_quantize_args* args) {
  return run_call(args, describe_quantize);
}

raggedmm_status raggedmm_dequantize(const raggedmm_quantize_args* args) {
  return run_call(args, [](const auto& whole, Executor& executor) {
    add(dequantize_step(whole, executor.memory()), whole.values, whole.stream, executor);
  });
}

raggedmm_status raggedmm_prepare(const raggedmm_tensor* data, const raggedmm_tensor* out, void* stream) {
  return run_call([&](Executor& executor) { add(prepare_step(data, out, false), out, stream, executor); });
}

raggedmm_status raggedmm_prepare_int4(const raggedmm_tensor* data, const raggedmm_tensor* out, void* stream) {
  return run_call([&](Executor& executor) { add(prepare_step(data, out, true), out, stream, executor); });
}

raggedmm_status raggedmm_swizzle_scales(const raggedmm_tensor* scale, const raggedmm_tensor* offs,
                                        const raggedmm_tensor* out, void* stream) {
  return run_call([&](Executor& executor) { add(swizzle_step(scale, offs, out), out, stream, executor); });
}

raggedmm_status raggedmm_transformed_bytes(const raggedmm_transform_args* args, size_t* bytes) {
  return status_of([&] {
    const Planning planning;
    const raggedmm_transform_args whole = read_struct("args", args);
    RAGGEDMM_REQUIRE(bytes != nullptr, "bytes is NULL, expected a place for the result");
    *bytes = transformed_bytes(whole);
  });
}

raggedmm_status raggedmm_transform_and_load_data_ptrs_on_device(const raggedmm_transform_args* args) {
  return run_call(args, [](const auto& whole, Executor& executor) {
    add(transform_step(whole), whole.buffer, whole.stream, executor);
  });
}
