#include "validate/pair_checks.hpp"

#include <algorithm>
#include <cinttypes>

namespace raggedmm {

Maybe maybe(const char* name, const raggedmm_tensor* tensor, int rank) {
  return tensor == nullptr ? std::nullopt : Maybe(std::in_place, name, tensor, rank, rank);
}

Argument matrix_like(const char* name, const raggedmm_tensor* tensor, int64_t rows, int64_t columns,
                     const Argument& x) {
  const Argument matrix(name, tensor, 2, 2);
  matrix.require_shape({rows, columns});
  matrix.require_dtype({x.dtype()});
  matrix.require_device_of(x);
  return matrix;
}

void require_dense(const Argument& tensor, DType dtype) {
  tensor.require_dtype({dtype});
  const bool is_empty = tensor.begin() == tensor.end();
  const bool is_dense = (tensor.extent(-1) == 1 || tensor.stride(-1) == 1) &&
                        (tensor->rank == 1 || tensor.extent(0) == 1 || tensor.stride(0) == tensor.extent(1));
  RAGGEDMM_REQUIRE(is_empty || is_dense, "%s has strides %s, expected those of a dense row-major tensor",
                   tensor.name().data(), tensor.strides_text().data());
}

int32_t checked_count(const char* name, int64_t value) {
  RAGGEDMM_REQUIRE(value >= 0 && value <= kMaxExtent, "%s is %" PRId64 ", expected 0 to %" PRId64, name,
                   value, kMaxExtent);
  return static_cast<int32_t>(value);
}

PairValues pair_values_of(const Argument& tensor) {
  return {tensor.data(), tensor.stride(0), tensor.stride(-1), tensor.dtype()};
}

void require_ids(const Argument& ids, const Argument& tokens) {
  ids.require_dtype({DType::kInt32, DType::kInt64});
  ids.require_device_of(tokens);
  ids.require_shape({tokens.extent(0), ids.extent(1)});
  RAGGEDMM_REQUIRE(int64_t{ids.extent(0)} * ids.extent(1) <= kMaxExtent,
                   "%s has shape %s, expected at most %" PRId64 " elements", ids.name().data(),
                   ids.shape_text().data(), kMaxExtent);
}

void require_router_weights(const Argument& weights, const Argument& tokens) {
  weights.require_dtype({tokens.dtype(), DType::kFloat32});
  weights.require_device_of(tokens);
}

Maybe read_expert_map(const raggedmm_tensor* given, const Argument& tokens, Routing& routing) {
  const Maybe map = maybe("expert_map", given, 1);
  if (!map) return map;
  require_dense(*map, DType::kInt32);
  map->require_device_of(tokens);
  RAGGEDMM_REQUIRE(
      map->extent(0) >= std::max(routing.experts, 1),
      "expert_map has %d entries, expected one for each expert of all ranks, and so at least this rank's %d",
      map->extent(0), std::max(routing.experts, 1));
  routing.expert_map = static_cast<const int32_t*>(map->data());
  routing.mapped_ids = map->extent(0);
  return map;
}

}  // namespace raggedmm
