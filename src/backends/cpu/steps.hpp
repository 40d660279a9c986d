// Each step on the CPU, as plainly as it can be written.
#pragma once

#include "backends/step.hpp"

namespace raggedmm::cpu {

void compute(const ProductStep& step);
void compute(const LoadStep& step);

void compute(const SortStep& step);
void compute(const LabelStep& step);
void compute(const GatherStep& step);
void compute(const CombineStep& step);
void compute(const DotStep& step);
void compute(const ActivationStep& step);
void compute(const CopyStep& step);

void compute(const RouteStep& step);
void compute(const RouterStep& step);
void compute(const RouteGradientStep& step);

void compute(const GatherCodesStep& step);
void compute(const QuantizeStep& step);
void compute(const DequantizeStep& step);
void compute(const PrepareStep& step);
void compute(const SwizzleStep& step);
void compute(const TransformStep& step);

void compute(const BlockRowsStep& step);
void compute(const CastStep& step);
void compute(const GradientCastStep& step);

}  // namespace raggedmm::cpu
