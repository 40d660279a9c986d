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
  layer::Chain(is_on_gpu(place), {place.device, stream}, nullptr).run(step);
}

auto walk_of(const raggedmm_quantize_args& args, Workspace& workspace) {
  return [step = quantize_step(args, workspace)](layer::Chain& chain) { chain.quantize(step); };
}

}  // namespace
}  // namespace raggedmm::quantized

using raggedmm::status_of;
using raggedmm::status_of_call;
using raggedmm::status_of_plan;
namespace layer = raggedmm::layer;
namespace quantized = raggedmm::quantized;

raggedmm_status raggedmm_quantize_plan(const raggedmm_quantize_args* args, raggedmm_plan* plan) {
  return status_of_plan(args, plan, [](const auto& whole) {
    raggedmm::Workspace unused;
    const auto walk = quantized::walk_of(whole, unused);
    return layer::public_plan(
        layer::plan_chain(raggedmm::is_on_gpu(*whole.values), {whole.values->device}, walk));
  });
}

raggedmm_status raggedmm_quantize(const raggedmm_quantize_args* args) {
  return status_of_call(args, [](const auto& whole) {
    auto workspace = raggedmm::Workspace::of(whole);
    const auto walk = quantized::walk_of(whole, workspace);
    layer::run_chain(raggedmm::is_on_gpu(*whole.values), {whole.values->device, whole.stream}, workspace,
                     walk);
  });
}

raggedmm_status raggedmm_dequantize(const raggedmm_quantize_args* args) {
  return status_of_call(args, [](const auto& whole) {
    const auto step = quantized::dequantize_step(whole);
    quantized::run(step, *whole.values, whole.stream);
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
  return status_of_call(args, [&](const auto& whole) {
    const raggedmm::Planning planning;
    RAGGEDMM_REQUIRE(bytes != nullptr, "bytes is NULL, expected a place for the result");
    *bytes = quantized::transformed_bytes(whole);
  });
}

raggedmm_status raggedmm_transform_and_load_data_ptrs_on_device(const raggedmm_transform_args* args) {
  return status_of_call(args, [](const auto& whole) {
    const auto step = quantized::transform_step(whole);
    quantized::run(step, *whole.buffer, whole.stream);
  });
}
