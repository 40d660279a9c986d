// The forward pass, in stages, so that the block can set a shared expert's beside the routed experts'.
#pragma once

#include <optional>

#include "layer/pass.hpp"

namespace raggedmm::layer {

class Forward {
 public:
  Forward(const LayerRequest& layer, Executor& executor) : layer_(layer), pass_(layer, executor, 1) {}

  // In this order.
  void find_activations();
  void project_down();
  void combine(const Addend& shared_output);

  // What its first product gathered from, if it did.
  [[nodiscard]] const QuantizedMatrix& quantized_tokens() const { return tokens_; }

 private:
  [[nodiscard]] std::optional<Request> fused_product() const;
  [[nodiscard]] bool gathers_in(const Request& product) const;
  void set_rows(Request& product);
  void activate_in(Request product);
  void activate_apart();
  [[nodiscard]] bool keeps_preactivations() const;
  [[nodiscard]] bool combines() const;

  const LayerRequest& layer_;
  Pass pass_;
  QuantizedMatrix tokens_;
  // What the second product takes, and the values that an adapter takes.
  QuantizedMatrix activations_;
  Matrix activation_values_;
};

// The layer, or the whole block if it has a route.
void forward(const LayerRequest& layer, Executor& executor);

}  // namespace raggedmm::layer
