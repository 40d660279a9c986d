#include "validate/routing.hpp"

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "core/failure.hpp"
#include "validate/pair_checks.hpp"
#include "validate/tensor_lists.hpp"

namespace raggedmm {
namespace {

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
    require_dense(row_of_pair, DType::kInt32);
    require_ids(row_of_pair, tokens);
    rows.require_dtype({tokens.dtype()});
    rows.require_device_of(tokens);
    rows.require_shape({rows.extent(0), tokens.extent(1)});
    if (args.router_weights == nullptr) return;
    weights.emplace("router_weights", args.router_weights, 2, 2);
    require_router_weights(*weights, tokens);
    weights->require_shape({row_of_pair.extent(0), row_of_pair.extent(1)});
  }

  [[nodiscard]] Routing routing() const {
    return {tokens.extent(0), row_of_pair.extent(1), rows.extent(0),
            static_cast<int32_t*>(row_of_pair.data())};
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
    require_dense(offs, DType::kInt32);
    offs.require_device_of(pairs.tokens);
    require_group_count(offs.extent(0), "experts");
    Routing& routing = step.gather.routing;
    routing.ids = pair_values_of(ids);
    routing.experts = offs.extent(0);
    const Maybe map = read_expert_map(args.expert_map, pairs.tokens, routing);
    pairs.require_apart({pairs.rows, pairs.row_of_pair, offs}, {pairs.tokens, pairs.weights, ids, map});
    step.slab_rows = checked_count("slab_rows", args.slab_rows);
    if (step.slab_rows > 0) {
      pairs.rows.require_shape({int64_t{step.slab_rows} * routing.experts, pairs.tokens.extent(1)});
      checked_count("the number of rows and pairs together", int64_t{routing.rows} + routing.pairs());
    } else {
      pairs.rows.require_shape({std::min(routing.rows, routing.pairs()), pairs.tokens.extent(1)});
    }
    step.ends = static_cast<int32_t*>(offs.data());
  } else {
    RAGGEDMM_REQUIRE(args.offs == nullptr, "offs is given without topk_ids, expected both or neither");
    RAGGEDMM_REQUIRE(args.expert_map == nullptr && args.slab_rows == 0,
                     "expert_map or slab_rows is given without topk_ids, expected neither");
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
