#include "backends/cpu/cpu.hpp"

#include <cstring>

#include "backends/cpu/steps.hpp"

namespace raggedmm::cpu {

void compute(const LoadStep& step) { std::memmove(step.destination, step.bytes.data(), step.bytes.size()); }

void run(const Steps& steps, const Stream& /*unused*/) {
  for (const Step& step : steps) std::visit([](const auto& own) { compute(own); }, step);
}

}  // namespace raggedmm::cpu
