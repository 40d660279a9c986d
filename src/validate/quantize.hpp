// Calls that quantize, dequantize, prepare or swizzle: each is checked, and restated as a step.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/quantized.hpp"
#include "core/swizzle.hpp"
#include "raggedmm/raggedmm.h"
#include "validate/workspace.hpp"

namespace raggedmm::quantized {

QuantizeStep quantize_step(const raggedmm_quantize_args& args, CallMemory& memory);
DequantizeStep dequantize_step(const raggedmm_quantize_args& args, CallMemory& memory);
PrepareStep prepare_step(const raggedmm_tensor* data, const raggedmm_tensor* out, bool are_integers);
SwizzleStep swizzle_step(const raggedmm_tensor* scale, const raggedmm_tensor* offs,
                         const raggedmm_tensor* out);

// These two allocate nothing, even in a thread's first call.
size_t transformed_bytes(const raggedmm_transform_args& args);
TransformStep transform_step(const raggedmm_transform_args& args);

}  // namespace raggedmm::quantized
