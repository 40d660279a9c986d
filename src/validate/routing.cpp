#include "validate/routing.hpp"

#include <initializer_list>
#include <optional>

#include "core/failure.hpp"
#include "validate/layer.hpp"

namespace raggedmm {
namespace {

using Maybe = std::optional<Argument>;

void require_dense_int32(const Argument& tensor) {
  tensor.require_dtype({DType::kInt32});
  const bool is_empty = tensor.begin() == tensor.end();
  const bool is_dense = (tensor.extent(-1) == 1 || tensor.stride(-1) == 1) &&
                        (tensor->rank == 1 || tensor.extent(0) == 1 || tensor.stride(0) == tensor.extent(1));
  RAGGEDMM_REQUIRE(is_empty || is_dense, "%s has strides %s, expected those of a dense row-major tensor",
                   tensor.name().data(), tensor.strides_text().data());
}

// The tensors that all three calls take, checked against each other.
struct Pairs {
  Argument tokens, rows, row_of_pair;
  Maybe weights;
  CallMemory& memory;

  Pairs(const raggedmm_routing_args& args, CallMemory& own_memory)
      : tokens("tokens", args.tokens, 2, 2),
        rows("rows", args.rows, 2, 2),
        row_of_pair("row_of_pair", args.row_of_pair, 2, 2),
        memory(own_memory) {
    require_operand(tokens);
    require_dense_int32(row_of_pair);
    require_ids(row_of_pair, tokens);
    rows.require_dtype({tokens.dtype()});
    rows.require_device_of(tokens);
    rows.require_shape({routing().pairs(), tokens.extent(1)});
    if (args.router_weights == nullptr) return;
    weights.emplace("router_weights", args.router_weights, 2, 2);
    require_router_weights(*weights, tokens);
    weights->require_shape({row_of_pair.extent(0), row_of_pair.extent(1)});
  }

  [[nodiscard]] Routing routing() const {
    return {tokens.extent(0), row_of_pair.extent(1), static_cast<int32_t*>(row_of_pair.data())};
  }
  [[nodiscard]] PairValues scale() const { return weights ? pair_values_of(*weights) : PairValues{}; }

  void require_apart(std::initializer_list<Maybe> written, std::initializer_list<Maybe> read) {
    Outputs outputs(memory);
    for (const Maybe& each : written) {
      if (each) outputs.add(*each);
    }
    outputs.require_apart_from_each_other();
    for (const Maybe& each : read) {
      if (each) outputs.require_apart_from(*each);
    }
  }
};

}  // namespace

SortStep dispatch_step(const raggedmm_routing_args& args, CallMemory& memory) {
  Pairs pairs(args, memory);
  SortStep step{.gather = {pairs.routing(), matrix_of(pairs.tokens), matrix_of(pairs.rows), pairs.scale(),
                           pairs.tokens.dtype(), pairs.tokens.extent(1), true}};
  if (args.topk_ids != nullptr) {
    const Argument ids("topk_ids", args.topk_ids, 2, 2);
    const Argument offs("offs", args.offs, 1, 1);
    require_ids(ids, pairs.tokens);
    pairs.row_of_pair.require_shape({ids.extent(0), ids.extent(1)});
    require_dense_int32(offs);
    offs.require_device_of(pairs.tokens);
    require_group_count(offs.extent(0), "experts");
    pairs.require_apart({pairs.rows, pairs.row_of_pair, offs}, {pairs.tokens, pairs.weights, ids});
    step.gather.routing.ids = pair_values_of(ids);
    step.gather.routing.experts = offs.extent(0);
    step.ends = static_cast<int32_t*>(offs.data());
  } else {
    RAGGEDMM_REQUIRE(args.offs == nullptr, "offs is given without topk_ids, expected both or neither");
    pairs.require_apart({pairs.rows}, {pairs.tokens, pairs.weights, pairs.row_of_pair});
  }
  return step;
}

CombineStep combine_step(const raggedmm_routing_args& args, CallMemory& memory) {
  Pairs pairs(args, memory);
  pairs.require_apart({pairs.tokens}, {pairs.rows, pairs.weights, pairs.row_of_pair});
  return {pairs.routing(), matrix_of(pairs.rows), matrix_of(pairs.tokens),
          pairs.scale(),   pairs.tokens.dtype(),  pairs.tokens.extent(1)};
}

DotStep dot_step(const raggedmm_routing_args& args, CallMemory& memory) {
  Pairs pairs(args, memory);
  RAGGEDMM_REQUIRE(pairs.weights.has_value(), "router_weights is NULL, expected a tensor");
  pairs.require_apart({pairs.weights}, {pairs.tokens, pairs.rows, pairs.row_of_pair});
  return {pairs.routing(),
          pairs.scale(),
          nullptr,
          0,
          matrix_of(pairs.tokens),
          matrix_of(pairs.rows),
          pairs.tokens.dtype(),
          pairs.tokens.dtype(),
          pairs.tokens.extent(1)};
}

}  // namespace raggedmm
