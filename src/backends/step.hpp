// All that a back end is asked to do. Each has `void run(const Steps&, const Stream&)`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory_resource>
#include <span>
#include <variant>

#include "core/casts.hpp"
#include "core/quantized.hpp"
#include "core/request.hpp"
#include "core/route.hpp"
#include "core/steps.hpp"
#include "core/swizzle.hpp"
#include "plan/choice.hpp"

namespace raggedmm {

struct ProductStep {
  Request request;
  // For a GPU.
  plan::Choice choice;
  void* map_slots = nullptr;
  const ProductStep* companion = nullptr;  // an independent one, which shares its launch
};

// Host bytes to the device's memory.
struct LoadStep {
  std::span<const std::byte> bytes;
  void* destination;
};

using Step = std::variant<ProductStep, LoadStep, SortStep, LabelStep, GatherStep, CombineStep, DotStep,
                          ActivationStep, CopyStep, RouteStep, RouterStep, RouteGradientStep, GatherCodesStep,
                          QuantizeStep, DequantizeStep, PrepareStep, SwizzleStep, TransformStep,
                          BlockRowsStep, CastStep, GradientCastStep>;
using Steps = std::pmr::list<Step>;

struct Stream {
  int32_t device = 0;
  void* handle = nullptr;
  int32_t max_sms = 0;  // that the call's kernels may take; zero for all
};

}  // namespace raggedmm
