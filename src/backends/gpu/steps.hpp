// The launches of each step.
#pragma once

#include "backends/gpu/launcher.hpp"
#include "backends/step.hpp"

namespace raggedmm::gpu {

void enqueue(const ProductStep& step, const Launcher& launcher);
void enqueue(const LoadStep& step, const Launcher& launcher);
void enqueue(const SortStep& step, const Launcher& launcher);
void enqueue(const LabelStep& step, const Launcher& launcher);
void enqueue(const GatherStep& step, const Launcher& launcher);
void enqueue(const CombineStep& step, const Launcher& launcher);
void enqueue(const DotStep& step, const Launcher& launcher);
void enqueue(const ActivationStep& step, const Launcher& launcher);
void enqueue(const CopyStep& step, const Launcher& launcher);
void enqueue(const RouteStep& step, const Launcher& launcher);
void enqueue(const RouterStep& step, const Launcher& launcher);
void enqueue(const RouteGradientStep& step, const Launcher& launcher);
void enqueue(const GatherCodesStep& step, const Launcher& launcher);
void enqueue(const QuantizeStep& step, const Launcher& launcher);
void enqueue_with_activation(const QuantizeStep& step, const Launcher& launcher);
void enqueue(const DequantizeStep& step, const Launcher& launcher);
void enqueue(const PrepareStep& step, const Launcher& launcher);
void enqueue(const SwizzleStep& step, const Launcher& launcher);
void enqueue(const TransformStep& step, const Launcher& launcher);
void enqueue(const BlockRowsStep& step, const Launcher& launcher);
void enqueue(const CastStep& step, const Launcher& launcher);
void enqueue(const GradientCastStep& step, const Launcher& launcher);

}  // namespace raggedmm::gpu
