#include "plan/choice.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "kernels/gemm/variants.hpp"
#include "plan/launch_header.hpp"
#include "plan/operands.hpp"
#include "plan/scale_staging.hpp"
#include "plan/streaming.hpp"
#include "plan/variant_choice.hpp"

namespace raggedmm::plan {
namespace {

using pipeline::Geometry;
using pipeline::Major;

// The measurements behind the rules in this file are in docs/performance.md.

// A product of one strip, such as an adapter's, takes the time of reading `left`.
bool is_narrow(const Shape& shape) { return shape.columns <= pipeline::kStripColumns; }

// Drawing tiles evens out their costs and keeps neighbours in step, but its counter takes a launch to clear.
bool draws_tiles(const Request& request) {
  constexpr double kMinMultiplications = 4e9;
  constexpr double kMinStreamedWeights = 1 << 26;
  constexpr int32_t kMinStreamedDepth = 2048;  // shorter tiles leave too little to even out
  constexpr int32_t kMinNarrowGroup = 100;     // likewise
  if (request.tuning.schedule != RAGGEDMM_SCHEDULE_DEFAULT)
    return request.tuning.schedule == RAGGEDMM_SCHEDULE_DYNAMIC;
  const Shape& shape = request.problem.shape;
  if (request.problem.sizes.are_ids) return false;                          // no sort has cleared a counter
  if (request.problem.has_lists() && !streams_weights(shape)) return true;  // the launch is made anyway
  if (request.problem.multiplications() >= kMinMultiplications) return true;
  const bool reads_one_operand =
      is_narrow(shape) || (shape.split == Split::kDepth && shape.rows <= pipeline::kMmaRows);
  if (reads_one_operand && request.tile_counter != nullptr)
    return shape.split_extent() > int64_t{kMinNarrowGroup} * shape.groups;
  const double active_groups =
      shape.split == Split::kRows ? std::min(shape.groups, likely_rows(shape)) : shape.groups;
  return shape.split != Split::kDepth && shape.depth >= kMinStreamedDepth &&
         active_groups * shape.columns * shape.depth * (request.problem.has_up ? 2 : 1) >=
             kMinStreamedWeights;
}

// In a narrow product every SM should have a tile. Shorter ones than that needs would spend their time on
// barriers.
int32_t tile_rows_of(const Problem& problem, const Geometry& geometry) {
  constexpr int64_t kTiles = 128;
  const Shape& shape = problem.shape;
  if (!is_narrow(shape) || geometry.method != pipeline::Method::kPlain || geometry.is_blackwell)
    return geometry.max_rows();
  const int64_t all_rows = int64_t{shape.rows} * (shape.split == Split::kRows ? 1 : shape.groups);
  const auto rows = round_up<int64_t>(all_rows / kTiles + 1, geometry.left_box_rows());
  return static_cast<int32_t>(std::min<int64_t>(rows, geometry.max_rows()));
}

bool can_store_columns(const Problem& problem, const Geometry& geometry) {
  return geometry.can_store_columns() && problem.out_dtype == geometry.dtype && !problem.accumulate &&
         problem.out.list == nullptr && problem.out.row_stride == 1;
}

// Where the time goes into FP32 sums' traffic, loading them is faster than TMA's adding. A bias must join the
// sums before the old values do.
void choose_store_path(const Problem& problem, const Geometry& geometry, Choice& choice) {
  constexpr int64_t kMaxLoadingDepth = 384;  // of the mean group
  choice.store_path = store_path_of(problem);
  if (!is_by_tma(choice.store_path) && can_store_columns(problem, geometry))
    choice.store_path = pipeline::StorePath::kColumns;
  const bool can_load = problem.bias.data == nullptr && geometry.can_load_old(problem.out_dtype);
  if (!problem.accumulate || !(can_load || geometry.fetches_old(problem.out_dtype))) return;
  if (problem.out_dtype == DType::kFloat32 && problem.shape.depth > kMaxLoadingDepth * problem.shape.groups)
    return;
  Problem overwriting = problem;
  overwriting.accumulate = false;
  choice.store_path = store_path_of(overwriting);
  choice.loads_old_output = can_load && is_by_tma(choice.store_path);
}

// A band's rows of `left` are read again for each column, so they should stay in L2.
int32_t band_of(const Request& request, int32_t tile_rows) {
  constexpr int64_t kBandBytes = int64_t{24} << 20;
  constexpr int64_t kMinRows = 1024;
  constexpr int64_t kMaxRows = 2048;
  if (request.tuning.band > 0) return request.tuning.band;
  const Shape& shape = request.problem.shape;
  const int64_t depth = shape.depth / (shape.split == Split::kDepth ? std::max(shape.groups, 1) : 1);
  const int element_bytes =
      request.problem.left_format == Format::kNone ? size_of(request.problem.input_dtype) : 1;
  const int64_t tile_bytes = std::max<int64_t>(depth, 1) * tile_rows * element_bytes;
  return static_cast<int32_t>(
      std::clamp(kBandBytes / tile_bytes, kMinRows / tile_rows, ceil_div<int64_t>(kMaxRows, tile_rows)));
}

CachePolicy policy_of(int32_t eviction, CachePolicy by_default) {
  return std::array{by_default, CachePolicy::kEvictNormal, CachePolicy::kEvictFirst,
                    CachePolicy::kEvictLast}[eviction];
}

int32_t promotion_bytes_of(int32_t promotion, int32_t by_default) {
  return std::array{by_default, 0, 64, 128, 256}[promotion];
}

// Where reading the weights takes the time, an H100's memory is faster in longer fetches. An H200's is
// slower.
bool fetches_weights_widely(const Request& request, int32_t tile_rows) {
  constexpr int32_t kH100BusBits = 5120;
  const Shape& shape = request.problem.shape;
  if (request.memory_bus_bits != kH100BusBits || shape.split == Split::kDepth) return false;
  if (has_nibbles(request.problem.right_format)) return streams_weights(shape);
  return !has_mean_rows_over(shape, tile_rows);
}

void choose_cache_hints(const Request& request, Choice& choice) {
  const raggedmm_tuning& tuning = request.tuning;
  std::pair promotions(tuning.l2_promotion_a, tuning.l2_promotion_b);
  std::pair evictions(tuning.eviction_a, tuning.eviction_b);
  if (request.transposed) {
    std::swap(promotions.first, promotions.second);
    std::swap(evictions.first, evictions.second);
  }
  choice.left.l2_promotion_bytes = promotion_bytes_of(promotions.first, 128);
  choice.right.l2_promotion_bytes = promotion_bytes_of(
      promotions.second, fetches_weights_widely(request, choice.tile_shape.max_rows) ? 256 : 128);
  const CachePolicy once =
      streams_weights(request.problem.shape) ? CachePolicy::kEvictFirst : CachePolicy::kEvictNormal;
  choice.left.policy = policy_of(evictions.first, CachePolicy::kEvictNormal);
  choice.right.policy = policy_of(evictions.second, once);
  choice.out_policy = policy_of(tuning.eviction_out, once);
}

template <class AnyGeometry>
void choose_loads(const Request& request, const AnyGeometry& geometry, Choice& choice) {
  if (geometry.stages_columns()) choice.staging = scale_staging_of(request, geometry.stage_depth());
  choose_cache_hints(request, choice);
}

Problem tiled_problem(const Request& request, const Choice& choice) {
  return choice.strips > 0 ? in_features(request.problem) : request.problem;
}

int32_t max_blocks(const Request& request, const Choice& choice) {
  // It bounds a list's slots before the GPU is known. Further SMs would stay idle.
  constexpr int32_t kMaxSms = 160;
  const Geometry& geometry = kVariants.at(choice.variant).geometry;
  const int cluster_size = choice.cluster_size;
  const int32_t list_blocks = request.problem.has_lists() && !kVariants.at(choice.variant).is_portable()
                                  ? kMaxSms * geometry.blocks_per_sm()
                                  : 0;
  double clusters = std::max(max_tile_count(tiled_problem(request, choice), choice.tile_shape), 1.0);
  for (const int32_t cap : {request.tuning.max_sms, list_blocks, 1 << 20}) {
    if (cap > 0)
      clusters = std::min<double>(clusters, cap / cluster_size);  // NOLINT(bugprone-integer-division)
  }
  return static_cast<int32_t>(clusters) * cluster_size;
}

}  // namespace

Choice choose(const Request& request) {
  const Problem& problem = request.problem;
  Choice choice;
  // The FP32 kernel reads any strides.
  const bool is_fp32 = problem.input_dtype == DType::kFloat32;
  const std::optional<Major> left = is_fp32 ? Major::kK : major_of(problem, Side::kLeft);
  const std::optional<Major> right = is_fp32 ? Major::kK : major_of(problem, Side::kRight);
  choice.left.needs_copy = !left;
  choice.right.needs_copy = !right || !are_scales_readable(request);
  if (!left || !right || choice.right.needs_copy) return choice;

  choice.variant = choose_variant(request, needs_of(request, *left, *right));
  const Variant& variant = kVariants.at(choice.variant);
  if (variant.is_portable()) {
    const portable::Geometry& own = variant.portable;
    choice.tile_shape = {own.max_rows, own.row_step(), own.columns() / (problem.has_up ? 2 : 1),
                         band_of(request, own.max_rows)};
    choice.left.is_k_major = *left == Major::kK;
    choice.right.is_k_major = *right == Major::kK;
  } else if (variant.abilities.streams) {
    choose_streaming_tiles(request, choice);
    choose_loads(request, variant.streaming, choice);
  } else {
    const Geometry& geometry = variant.geometry;
    choice.cluster_size = geometry.cluster_size;
    choice.store_path = pipeline::StorePath::k16Bit;
    if (request.fusion == Fusion::kNone) choose_store_path(problem, geometry, choice);
    const int row_step =
        geometry.row_step(choice.store_path == pipeline::StorePath::k16Bit && !problem.accumulate);
    const int32_t max_rows = tile_rows_of(problem, geometry);
    choice.tile_shape = {max_rows, row_step, geometry.cluster_size * columns_in_block(problem),
                         band_of(request, max_rows)};
    choice.draws_tiles = draws_tiles(request);
    choose_loads(request, geometry, choice);
  }
  choice.are_scales_skewed = scale_layout_of(request) == ScaleLayout::kSkewed;
  require_countable_tiles(tiled_problem(request, choice), choice.tile_shape);
  choice.max_blocks = max_blocks(request, choice);
  if (!problem.shape.has_output()) return choice;
  if (problem.has_lists() && !variant.is_portable()) {
    choice.slot_bytes = sizeof(TensorMap) * pipeline::kMapSets * pipeline::kMapsInSet * choice.max_blocks;
  }
  if ((choice.draws_tiles && request.tile_counter == nullptr) || request.sizes_by_value ||
      problem.has_lists())
    choice.header_bytes = launch_header_bytes(request);
  return choice;
}

int grid_size(const Choice& choice, int sm_count) {
  const Variant& variant = kVariants.at(choice.variant);
  const int cluster_size = choice.cluster_size;
  const int resident = sm_count * variant.abilities.blocks_per_sm;
  return std::min(choice.max_blocks, std::max(resident / cluster_size, 1) * cluster_size);
}

}  // namespace raggedmm::plan
