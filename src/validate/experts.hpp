// A raggedmm_experts after validation: the experts' parameters, their gradients, or buffers for those.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "raggedmm/raggedmm.h"
#include "validate/scale_checks.hpp"
#include "validate/tensor_lists.hpp"

namespace raggedmm {

struct Adapter {
  std::optional<Stack> a, b;
  float scale = 1;

  [[nodiscard]] int32_t rank() const { return a ? a->first().extent(1) : 0; }
};

// Any part may be absent.
struct Projection {
  std::optional<Stack> weights;
  std::optional<Argument> bias;
  StackScales scales;
  Adapter adapter;

  [[nodiscard]] bool is_quantized() const { return scales.format() != Format::kNone; }
  [[nodiscard]] bool is_empty() const { return !weights && !bias && !adapter.a && !adapter.b; }
};

struct Experts {
  Projection gate_up, up, down;

  [[nodiscard]] std::array<const Projection*, 3> all() const { return {&gate_up, &up, &down}; }
  [[nodiscard]] bool has_adapters() const { return gate_up.adapter.a || up.adapter.a || down.adapter.a; }

  [[nodiscard]] int32_t features() const {
    return down.weights ? static_cast<int32_t>(down.scales.elements_in(down.weights->first().extent(-1))) : 0;
  }

  template <class Visitor>
  void for_each_tensor(const Visitor& visit) const {
    for (const Projection* each : all()) {
      for (const auto* stack : {&each->weights, &each->adapter.a, &each->adapter.b}) {
        if (*stack) (*stack)->for_each(visit);
      }
      if (each->bias) visit(*each->bias);
      each->scales.for_each(visit);
    }
  }
};

enum class ExpertsRole : uint8_t { kParameters, kGradients, kBuffers, kShared };

// If they `are_turned`, the blocks of quantized weights run down their columns.
Experts experts_of(const raggedmm_experts* given, ExpertsRole role, bool are_turned = false);

// That gradients or buffers belong to tensors that the layer has. Casts stand for masters of any form.
void require_owners(const Experts& experts, ExpertsRole role, const Experts& owners, bool are_casts);

// E and I are those of the layer's `down`, and H is that of `x`. `holds_both` says that gate_up has 2I rows.
void require_fitting(const Experts& experts, ExpertsRole role, const Experts& owners, const Argument& x,
                     bool holds_both);

}  // namespace raggedmm
