// The layer's steps on the CPU, each as plainly as it can be written.
#pragma once

#include "core/quantized.hpp"
#include "core/steps.hpp"
#include "core/swizzle.hpp"

namespace raggedmm::cpu {

void run(const SortStep& step);
void run(const LabelStep& step);
void run(const GatherStep& step);
void run(const CombineStep& step);
void run(const DotStep& step);
void run(const ActivationStep& step);

void run(const QuantizeStep& step);
void run(const DequantizeStep& step);
void run(const PrepareStep& step);
void run(const SwizzleStep& step);
void run(const TransformStep& step);

}  // namespace raggedmm::cpu
