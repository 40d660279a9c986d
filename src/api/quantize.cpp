// The C entry points that make and rearrange quantized tensors.
#include "api/status.hpp"
#include "layer/chain.hpp"
#include "quantize/request.hpp"
#include "raggedmm/raggedmm.h"

namespace raggedmm::quantized {
namespace {

// `place` is a tensor that has been checked.
template <class Step>
void run(const Step& step, const raggedmm_tensor& place, void* stream) {
  layer::Chain(is_on_gpu(place), place.device, stream, nullptr).run(step);
}

auto walk_of(const raggedmm_quantize_args& args) {
  return [step = quantize_step(args)](layer::Chain& chain) { chain.quantize(step); };
}

}  // namespace
}  // namespace raggedmm::quantized

using raggedmm::require_sized;
using raggedmm::status_of;
namespace layer = raggedmm::layer;
namespace quantized = raggedmm::quantized;

raggedmm_status raggedmm_quantize_plan(const raggedmm_quantize_args* args, raggedmm_plan* plan) {
  return status_of([&] {
    const auto walk = quantized::walk_of(require_sized("args", args));
    require_sized("plan", plan) =
        layer::public_plan(layer::plan_chain(raggedmm::is_on_gpu(*args->values), args->values->device, walk));
  });
}

raggedmm_status raggedmm_quantize(const raggedmm_quantize_args* args) {
  return status_of([&] {
    const auto walk = quantized::walk_of(require_sized("args", args));
    layer::run_chain(raggedmm::is_on_gpu(*args->values), args->values->device, *args, walk);
  });
}

raggedmm_status raggedmm_dequantize(const raggedmm_quantize_args* args) {
  return status_of([&] {
    const auto step = quantized::dequantize_step(require_sized("args", args));
    quantized::run(step, *args->values, args->stream);
  });
}

raggedmm_status raggedmm_prepare(const raggedmm_tensor* data, const raggedmm_tensor* out, void* stream) {
  return status_of([&] {
    const auto step = quantized::prepare_step(data, out);
    quantized::run(step, *out, stream);
  });
}

raggedmm_status raggedmm_swizzle_scales(const raggedmm_tensor* scale, const raggedmm_tensor* offs,
                                        const raggedmm_tensor* out, void* stream) {
  return status_of([&] {
    const auto step = quantized::swizzle_step(scale, offs, out);
    quantized::run(step, *out, stream);
  });
}

raggedmm_status raggedmm_transformed_bytes(const raggedmm_transform_args* args, size_t* bytes) {
  return status_of([&] {
    RAGGEDMM_REQUIRE(bytes != nullptr, "bytes is NULL, expected a place for the result");
    *bytes = quantized::transformed_bytes(require_sized("args", args));
  });
}

raggedmm_status raggedmm_transform_and_load_data_ptrs_on_device(const raggedmm_transform_args* args) {
  return status_of([&] {
    const auto step = quantized::transform_step(require_sized("args", args));
    quantized::run(step, *args->buffer, args->stream);
  });
}
