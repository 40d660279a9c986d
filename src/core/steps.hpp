// The steps of the experts layer other than its products. Each back end has a function for each.
//
// A pair is a token and one of its top_k slots: pair = token * top_k + slot. A row is a pair's place once the
// pairs are sorted by expert.
#pragma once

#include <cstdint>

#include "core/activation.hpp"
#include "core/device_errors.hpp"
#include "core/dtype.hpp"
#include "core/host_device.hpp"
#include "core/problem.hpp"

namespace raggedmm {

// A [tokens, top_k] tensor: ids, router weights or their gradients.
struct PairValues {
  void* data = nullptr;
  int64_t token_stride = 0;
  int64_t slot_stride = 0;
  DType dtype = DType::kFloat32;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int64_t offset(uint32_t pair, uint32_t top_k) const {
    if (token_stride == slot_stride * top_k) return pair * slot_stride;
    return pair / top_k * token_stride + pair % top_k * slot_stride;
  }
};

// The row of a pair for which there was no room.
inline constexpr int32_t kDroppedPair = INT32_MIN + 1;

struct Routing {
  int32_t tokens = 0;
  int32_t top_k = 0;
  int32_t rows = 0;  // that buffers hold: one for each pair, unless the caller has set a capacity
  // Skipped pairs are sorted last. Theirs is the complement of the row, and so negative. If this is null,
  // each pair is its own row.
  int32_t* row_of_pair = nullptr;
  PairValues ids;
  int32_t experts = 0;
  const int32_t* expert_map = nullptr;  // or each id's expert
  int32_t mapped_ids = 0;
  int32_t slab_tokens =
      0;  // if not zero, each expert has a slab of so many, and `ids` count those that it takes
  // These have a value for each row, and are null unless a later step needs them.
  int32_t* token_of_row = nullptr;
  int32_t* expert_of_row = nullptr;  // zero if skipped
  int32_t* end_of_row = nullptr;     // where its expert's rows end; if skipped, where the last expert's do
  float* weight_of_row = nullptr;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t pairs() const { return tokens * top_k; }
  // A skipped pair's is `experts`.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t expert_of(uint32_t pair) const {
    int64_t id = given_for(pair);
    if (slab_tokens > 0)
      id = static_cast<int32_t>(pair % slab_tokens) < id ? static_cast<int32_t>(pair / slab_tokens) : -1;
    if (expert_map != nullptr) id = id >= 0 && id < mapped_ids ? expert_map[id] : -1;
    return id >= 0 && id < experts ? static_cast<int32_t>(id) : experts;
  }
  // Bits of the status word.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE uint32_t errors_of(uint32_t pair) const {
    if (slab_tokens == 0 && expert_map == nullptr) return 0;
    const int64_t given = given_for(pair);
    if (slab_tokens > 0) return given >= 0 && given <= slab_tokens ? 0 : kBadCounts;
    return given >= 0 && given < mapped_ids && expert_map[given] >= -1 && expert_map[given] < experts
               ? 0
               : kBadIds;
  }
  // Its id, or its slab's count.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int64_t given_for(uint32_t pair) const {
    const int64_t offset = ids.offset(slab_tokens > 0 ? pair / slab_tokens : pair, top_k);
    return ids.dtype == DType::kInt64 ? static_cast<const int64_t*>(ids.data)[offset]
                                      : static_cast<const int32_t*>(ids.data)[offset];
  }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t row_of(int32_t pair) const {
    if (row_of_pair != nullptr) return row_of_pair[pair];
    return expert_of(pair) < experts ? pair : ~pair;
  }
  // A caller may pass in a row_of_pair that holds anything.
  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool has(int32_t row) const {
    return static_cast<uint32_t>(row) < static_cast<uint32_t>(rows);
  }
};

// rows[row] = scale[pair] * tokens[token], for every pair that is not skipped.
struct GatherStep {
  Routing routing;
  Matrix tokens;  // without data, all ones
  Matrix rows;    // without data, there is nothing to do
  PairValues scale;
  DType dtype = DType::kBFloat16;
  int32_t columns = 0;
  bool zeroes_skipped_rows = false;
};

// to = scale * row_weights[row] * from, rounded once, for an adapter's small matrices. They may be one
// memory.
struct CopyStep {
  int32_t groups = 1;
  int32_t rows = 0;
  int32_t columns = 0;
  Matrix from, to;
  DType from_dtype = DType::kBFloat16;  // that of `to`, or FP32
  DType dtype = DType::kBFloat16;
  float scale = 1;
  const float* row_weights = nullptr;
  UsedRows used_rows;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE float factor_of(int64_t row) const {
    return row_weights == nullptr ? scale : scale * row_weights[row];
  }
};

inline constexpr int kTileCounters = 16;  // a pass's further products clear their own

// Sorts the pairs by expert, stably, fills in `gather.routing`, and then gathers.
struct SortStep {
  GatherStep gather;
  PairValues weights;
  int32_t* ends = nullptr;           // [experts]
  int32_t* tile_counters = nullptr;  // [kTileCounters], cleared for the products that follow
  int32_t* chunk_counts = nullptr;   // [chunk_count_size()]
  bool is_counted = false;           // the previous kernel has filled those in
  int32_t slab_rows = 0;             // if not zero, expert e's rows start at e * slab_rows
  uint32_t* error_word = nullptr;

  // A GPU cuts the pairs into chunks, and each must know how many of the others went to each expert. It reads
  // either all ids or a table of counts, whichever is shorter.
  static constexpr int32_t kMaxChunks = 128;
  [[nodiscard]] int64_t chunk_count_size() const {
    constexpr int32_t kPairsWorthALaunch = 16384;
    const int64_t size = int64_t{kMaxChunks} * (gather.routing.experts + 1);
    return gather.routing.pairs() > kPairsWorthALaunch && gather.routing.pairs() > size ? size : 0;
  }
};

// Fills in the routing of rows that are already sorted, with a top_k of one. Rows of no group are skipped.
struct LabelStep {
  Routing routing;
  Problem groups;  // only its shape, sizes and input dtype count
  PairValues weights;
  UsedRows used_rows;
};

// One more term of each token's sum, if it has data.
struct Addend {
  Matrix values;
  PairValues scale;  // FP32, with one slot
};

// tokens[token] = the sum, in order of slot and in FP32, of scale[pair] * rows[row], and then of the addends.
// A dropped pair makes it NaN.
struct CombineStep {
  Routing routing;
  Matrix rows;  // the sum of `parts` matrices, one after another
  Matrix tokens;
  PairValues scale;
  DType dtype = DType::kBFloat16;
  int32_t columns = 0;
  int32_t parts = 1;
  bool starts_early = false;  // only `rows` and the addends' values come from the previous kernel
  Addend addends[2];          // a shared expert's output, and the caller's own
  uint32_t* error_word = nullptr;
};

// A router weight's gradient: out[pair] = the sum of partial_sums[row] + tokens[token] . rows[row].
struct DotStep {
  Routing routing;
  PairValues out;  // zero for a skipped pair
  const float* partial_sums = nullptr;
  int32_t partial_sums_in_row = 0;
  Matrix tokens, rows;  // as in CombineStep
  DType dtype = DType::kBFloat16;
  DType rows_dtype = DType::kBFloat16;
  int32_t columns = 0;
  int32_t parts = 1;
  bool rows_are_by_expert = false;
};

// Pre-activations or their gradients, each [rows, features]. If they are interleaved, the column strides are
// 2. Without a gate, only `gate` is used.
struct Halves {
  Matrix gate, up;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE bool are_interleaved() const { return gate.column_stride == 2; }
};

inline constexpr int kOctet = 8;  // the features that a thread takes at once
inline constexpr int kFeaturesInPartialSum = 64;

// activations = row_weights * activation(pre), each rounded. Backward, `grad` is the gradient of the
// activations but for the row weights, and two more results follow. A result without data is not wanted.
struct ActivationStep {
  Activation activation;
  DType dtype = DType::kBFloat16;
  int32_t rows = 0;
  int32_t features = 0;
  Halves pre;
  Matrix activations;
  const float* row_weights = nullptr;
  Matrix grad;  // it may be the same memory as `activations`
  Halves grad_pre;
  float* partial_sums = nullptr;  // of grad * activation(pre): [rows, partial_sums_in_row()]
  UsedRows used_rows;

  [[nodiscard]] RAGGEDMM_HOST_DEVICE int32_t partial_sums_in_row() const {
    return ceil_div(features, kFeaturesInPartialSum);
  }
  [[nodiscard]] RAGGEDMM_HOST_DEVICE float& partial_sum_of(uint32_t row, uint32_t feature) const {
    return partial_sums[uint64_t{row} * static_cast<uint32_t>(partial_sums_in_row()) +
                        feature / kFeaturesInPartialSum];
  }
};

// What a product does with its sums, once they are rounded.
enum class Fusion : uint8_t {
  kNone,        // stores them
  kActivation,  // they are an ActivationStep's `pre`, and are stored only if that has data
  kGradient,    // they are its `grad`, and are not stored
};

}  // namespace raggedmm
