// The layer's steps on the CPU, each as plainly as it can be written.
#pragma once

#include "core/steps.hpp"

namespace raggedmm::cpu {

void run(const SortStep& step);
void run(const LabelStep& step);
void run(const GatherStep& step);
void run(const CombineStep& step);
void run(const DotStep& step);
void run(const ActivationStep& step);

}  // namespace raggedmm::cpu
