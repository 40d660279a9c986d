// The GPU back end, as the entry points see it. The files gpu*.cpp implement it, or no_gpu.cpp in a
// build without CUDA.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "core/request.hpp"
#include "core/steps.hpp"
#include "core/swizzle.hpp"
#include "raggedmm/raggedmm.h"
#include "runtime/backend.hpp"
#include "runtime/choice.hpp"
#include "runtime/variants.hpp"

namespace raggedmm::runtime {

struct Stream {
  int32_t device;
  void* handle = nullptr;
  int32_t max_sms = 0;  // that the call's kernels may take; zero for all
};

std::span<const Variant> built_variants();

// None if CUDA sees no such device. It starts no context. Throws as backend_for does.
std::optional<Target> target_of(int32_t device);

// The choice must be runnable, and the workspace as large as it asks.
void enqueue_grouped_mm(const Request& request, const Choice& choice, void* workspace, void* stream);

void enqueue_value(std::span<const std::byte> value, void* destination, const Stream& stream);

void enqueue(const SortStep& step, const Stream& stream);
void enqueue(const LabelStep& step, const Stream& stream);
void enqueue(const GatherStep& step, const Stream& stream);
void enqueue(const CombineStep& step, const Stream& stream);
void enqueue(const DotStep& step, const Stream& stream);
void enqueue(const ActivationStep& step, const Stream& stream);

void enqueue(const QuantizeStep& step, const Stream& stream);
void enqueue(const DequantizeStep& step, const Stream& stream);
void enqueue(const PrepareStep& step, const Stream& stream);
void enqueue(const SwizzleStep& step, const Stream& stream);
void enqueue(const TransformStep& step, const Stream& stream);

void check_device_errors();

}  // namespace raggedmm::runtime
