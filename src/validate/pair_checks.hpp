// Checks that the layer, the router and the routing functions share.
#pragma once

#include <cstdint>
#include <optional>

#include "core/failure.hpp"
#include "core/steps.hpp"
#include "validate/tensor_checks.hpp"

namespace raggedmm {

using Maybe = std::optional<Argument>;

Maybe maybe(const char* name, const raggedmm_tensor* tensor, int rank);
Argument matrix_like(const char* name, const raggedmm_tensor* tensor, int64_t rows, int64_t columns,
                     const Argument& x);
void require_dense(const Argument& tensor, DType dtype);
// From zero to kMaxExtent.
int32_t checked_count(const char* name, int64_t value);

template <class Enum>
Enum checked_enum(const char* name, int32_t value, Enum last) {
  RAGGEDMM_REQUIRE(value >= 0 && value <= last, "%s is %d, expected 0 to %d", name, value, last);
  return static_cast<Enum>(value);
}

PairValues pair_values_of(const Argument& tensor);
void require_ids(const Argument& ids, const Argument& tokens);
void require_router_weights(const Argument& weights, const Argument& tokens);
// Gives it to a routing that knows its experts.
Maybe read_expert_map(const raggedmm_tensor* given, const Argument& tokens, Routing& routing);

}  // namespace raggedmm
