#include "runtime/choice.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <string>
#include <utility>

#include "core/failure.hpp"
#include "runtime/operands.hpp"
#include "runtime/preamble.hpp"
#include "runtime/variants.hpp"

namespace raggedmm::runtime {
namespace {

using pipeline::Geometry;
using pipeline::Method;

// The measurements behind the rules in this file are in docs/performance.md.

bool has_mean_rows_over(const Shape& shape, int64_t rows) {
  return shape.rows > rows * (shape.split == Split::kRows ? shape.groups : 1);
}

// So few rows in a group that the time goes into streaming weights which only one tile reads.
bool streams_weights(const Shape& shape) {
  return shape.split != Split::kDepth && !has_mean_rows_over(shape, 16);
}

int32_t columns_in_block(const Problem& problem) {
  return (problem.has_up ? 1 : pipeline::kStrips) * pipeline::kStripColumns;
}

// Whether Blackwell's MMAs can take its codes and scales as they are.
bool is_block_scaled(const Request& request) {
  return request.backend == Backend::kSm100 && has_byte_scales(request.problem.left_format) &&
         !request.scales.left.is_prepared && !request.scales.right.is_prepared;
}

// On Blackwell, other quantized operands take the portable kernels, which apply every scale as it is.
Backend kernels_for(const Request& request) {
  const bool lacks_kernel = request.backend == Backend::kSm100 &&
                            request.problem.right_format != Format::kNone && !is_block_scaled(request);
  return lacks_kernel ? Backend::kPortable : request.backend;
}

Method method_of(const Request& request) {
  const Problem& problem = request.problem;
  if (problem.right_format == Format::kNone) return Method::kPlain;
  if (is_block_scaled(request)) {
    if (problem.left_format == Format::kNvFp4) return Method::kNvFp4;
    return problem.left_format == Format::kMxFp4 ? Method::kMxFp4 : Method::kMxFp8;
  }
  if (problem.left_format != Format::kNone) return Method::kFp8;
  return has_nibbles(problem.right_format) ? Method::kExpandNibbles : Method::kExpandBytes;
}

// Only a fused kernel of single blocks can take its rows from elsewhere.
bool must_gather(const Request& request) {
  return request.fusion == Fusion::kActivation &&
         (request.left_rows != nullptr || request.problem.sizes.are_ids);
}

bool serves(const portable::Geometry& own, const Geometry& operands, const Request& request) {
  if (own.dtype != operands.dtype || own.is_fp32()) return own.dtype == operands.dtype;
  return kernels_for(request) == Backend::kPortable && own.expands == (operands.method != Method::kPlain) &&
         (!own.is_short() || operands.left == pipeline::Major::kK);
}

bool serves(const Variant& variant, const Geometry& operands, const Request& request) {
  if (variant.is_portable()) return serves(variant.portable, operands, request);
  const Geometry& own = variant.geometry;
  if (kernels_for(request) != (own.is_blackwell ? Backend::kSm100 : Backend::kSm90) ||
      own.dtype != operands.dtype)
    return false;
  if (own.is_tall() && request.fusion == Fusion::kNone &&
      store_path_of(request.problem) != pipeline::StorePath::kNarrow)
    return false;
  return own.left == operands.left && own.right == operands.right &&
         own.ragged_depth == operands.ragged_depth && own.fusion == operands.fusion &&
         (own.is_tall() ? Method::kFp8 : own.method) == operands.method;
}

bool are_scales_readable(const Request& request) {
  return scale_layout_of(request.scales.right, request.problem.shape) != ScaleLayout::kUnreadable;
}

// All but the cluster size and the height of FP8 tiles; none if an operand cannot be read.
std::optional<Geometry> geometry_for(const Request& request) {
  const Problem& problem = request.problem;
  Geometry operands{.dtype = problem.input_dtype,
                    .ragged_depth = problem.shape.split == Split::kDepth,
                    .fusion = request.fusion,
                    .method = method_of(request)};
  if (problem.input_dtype == DType::kFloat32) return operands;
  const auto left = major_of(problem, Side::kLeft);
  const auto right = major_of(problem, Side::kRight);
  if (!left || !right || !are_scales_readable(request)) return std::nullopt;
  operands.left = *left;
  operands.right = *right;
  return operands;
}

std::string names_that_serve(const Geometry& operands, const Request& request) {
  std::string names;
  for (const Variant& variant : kVariants) {
    if (serves(variant, operands, request)) names += std::string(names.empty() ? "" : " or ") + variant.name;
  }
  return names;
}

int forced_variant(const Request& request, const Geometry& operands) {
  const raggedmm_tuning& tuning = request.tuning;
  const auto* found = std::ranges::find_if(kVariants, [&](const Variant& variant) {
    return serves(variant, operands, request) && std::strcmp(variant.name, tuning.variant) == 0;
  });
  RAGGEDMM_REQUIRE(found != kVariants.end(), "tuning.variant is '%.64s', expected %s for these operands",
                   tuning.variant, names_that_serve(operands, request).c_str());
  RAGGEDMM_REQUIRE(tuning.max_sms == 0 || tuning.max_sms >= found->geometry.cluster_size,
                   "tuning.max_sms is %d, expected at least %d for %s", tuning.max_sms,
                   found->geometry.cluster_size, found->name);
  return static_cast<int>(found - kVariants.begin());
}

bool is_paired(const Request& request, const Geometry& operands) {
  constexpr int64_t kMaxDeepRows = 32;  // of the kernel for 4-bit weights whose tiles are short
  const Shape& shape = request.problem.shape;
  if (request.fusion == Fusion::kGradient) return true;
  if (operands.method == Method::kFp8 || request.tuning.max_sms == 1 || must_gather(request)) return false;
  if (operands.method == Method::kExpandNibbles) return has_mean_rows_over(shape, kMaxDeepRows);
  // Sharing `left` between two blocks pays as soon as it is a fair part of the traffic.
  return !streams_weights(shape) && shape.columns > columns_in_block(request.problem);
}

int best_portable_variant(const Request& request, const Geometry& operands) {
  const bool wants_short = operands.dtype != DType::kFloat32 && operands.left == pipeline::Major::kK &&
                           !has_mean_rows_over(request.problem.shape, portable::kShortRows);
  const auto* found = std::ranges::find_if(kVariants, [&](const Variant& variant) {
    return variant.portable.is_short() == wants_short && serves(variant, operands, request);
  });
  return static_cast<int>(found - kVariants.begin());
}

int best_variant(const Request& request, const Geometry& operands) {
  if (kernels_for(request) == Backend::kPortable || operands.dtype == DType::kFloat32)
    return best_portable_variant(request, operands);
  const auto find = [&](bool is_tall, int cluster_size) {
    return std::ranges::find_if(kVariants, [&](const Variant& variant) {
      return variant.geometry.is_tall() == is_tall && variant.geometry.cluster_size == cluster_size &&
             serves(variant, operands, request);
    });
  };
  const bool wants_tall =
      operands.method == Method::kFp8 && (request.fusion != Fusion::kNone || has_tall_groups(request));
  const auto* found = wants_tall ? find(true, 2) : kVariants.end();
  if (found == kVariants.end()) found = find(false, is_paired(request, operands) ? 2 : 1);
  return static_cast<int>(found - kVariants.begin());
}

// Drawing tiles evens out their costs and keeps neighbours in step, but its counter takes a launch to clear.
bool draws_tiles(const Request& request) {
  constexpr double kMinMultiplications = 4e9;
  constexpr double kMinStreamedWeights = 1 << 26;
  constexpr int32_t kMinStreamedDepth = 2048;  // shorter tiles leave too little to even out
  if (request.tuning.schedule != RAGGEDMM_SCHEDULE_DEFAULT)
    return request.tuning.schedule == RAGGEDMM_SCHEDULE_DYNAMIC;
  const Shape& shape = request.problem.shape;
  if (request.problem.sizes.are_ids) return false;                          // no sort has cleared a counter
  if (request.problem.has_lists() && !streams_weights(shape)) return true;  // the launch is made anyway
  if (request.problem.multiplications() >= kMinMultiplications) return true;
  const double active_groups =
      shape.split == Split::kRows ? std::min(shape.groups, shape.rows) : shape.groups;
  return shape.split != Split::kDepth && shape.depth >= kMinStreamedDepth &&
         active_groups * shape.columns * shape.depth * (request.problem.has_up ? 2 : 1) >=
             kMinStreamedWeights;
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

void choose_cache_hints(const Request& request, Choice& choice) {
  constexpr int32_t kPromotionBytes = 128;
  const raggedmm_tuning& tuning = request.tuning;
  std::pair promotions(tuning.l2_promotion_a, tuning.l2_promotion_b);
  std::pair evictions(tuning.eviction_a, tuning.eviction_b);
  if (request.transposed) {
    std::swap(promotions.first, promotions.second);
    std::swap(evictions.first, evictions.second);
  }
  choice.left.l2_promotion_bytes = promotion_bytes_of(promotions.first, kPromotionBytes);
  choice.right.l2_promotion_bytes = promotion_bytes_of(promotions.second, kPromotionBytes);
  const CachePolicy once =
      streams_weights(request.problem.shape) ? CachePolicy::kEvictFirst : CachePolicy::kEvictNormal;
  choice.left.policy = policy_of(evictions.first, CachePolicy::kEvictNormal);
  choice.right.policy = policy_of(evictions.second, once);
  choice.out_policy = policy_of(tuning.eviction_out, once);
}

int32_t max_blocks(const Request& request, const Choice& choice) {
  constexpr int32_t kMaxSms =
      160;  // the most that any GPU has; it bounds a list's slots before the GPU is known
  const Geometry& geometry = kVariants.at(choice.variant).geometry;
  const int cluster_size = geometry.cluster_size;
  const int32_t list_blocks = request.problem.has_lists() && !kVariants.at(choice.variant).is_portable()
                                  ? kMaxSms * geometry.blocks_per_sm()
                                  : 0;
  double clusters = std::max(max_tile_count(request.problem, choice.tile_shape), 1.0);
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
  const std::optional<Geometry> operands = geometry_for(request);
  if (!operands) {
    choice.left.needs_copy = !major_of(problem, Side::kLeft);
    choice.right.needs_copy = !major_of(problem, Side::kRight) || !are_scales_readable(request);
    return choice;
  }

  choice.variant = request.tuning.variant != nullptr ? forced_variant(request, *operands)
                                                     : best_variant(request, *operands);
  const Variant& variant = kVariants.at(choice.variant);
  if (variant.is_portable()) {
    const portable::Geometry& own = variant.portable;
    choice.tile_shape = {own.max_rows, own.row_step(), own.columns(), band_of(request, own.max_rows)};
    choice.left.is_k_major = operands->left == pipeline::Major::kK;
    choice.right.is_k_major = operands->right == pipeline::Major::kK;
  } else {
    const Geometry& geometry = variant.geometry;
    choice.store_path =
        request.fusion == Fusion::kNone ? store_path_of(problem) : pipeline::StorePath::kNarrow;
    const int row_step = geometry.row_step(choice.store_path == pipeline::StorePath::kNarrow);
    choice.tile_shape = {geometry.max_rows(), row_step, geometry.cluster_size * columns_in_block(problem),
                         band_of(request, geometry.max_rows())};
    choice.draws_tiles = draws_tiles(request);
    choice.are_scales_skewed = scale_layout_of(request.scales.right, problem.shape) == ScaleLayout::kSkewed;
    choose_cache_hints(request, choice);
  }
  require_countable_tiles(problem, choice.tile_shape);
  choice.max_blocks = max_blocks(request, choice);
  if (!problem.shape.has_output()) return choice;
  if (problem.has_lists() && !variant.is_portable()) {
    choice.slot_bytes = sizeof(TensorMap) * pipeline::kMapSets * pipeline::kMapsInSet * choice.max_blocks;
  }
  if ((choice.draws_tiles && request.tile_counter == nullptr) || request.sizes_by_value ||
      problem.has_lists())
    choice.sent_bytes = preamble_bytes(request);
  return choice;
}

bool must_expand_left(const Request& request) {
  return request.on_gpu && has_byte_scales(request.problem.left_format) && !is_block_scaled(request);
}

Extents extents_of_left(const Problem& problem) {
  return {problem.shape.split == Split::kSlabs ? problem.shape.groups : 1, problem.shape.rows,
          problem.shape.depth};
}

DequantizeStep expand_left(Request& request, const Matrix& expanded) {
  Problem& problem = request.problem;
  DequantizeStep step{extents_of_left(problem), {problem.left, request.scales.left}, expanded};
  RAGGEDMM_REQUIRE(int64_t{step.extents.groups} * step.extents.rows <= kMaxExtent,
                   "a quantized mat_a has %d slabs of %d rows, expected under 2^31 rows in all",
                   step.extents.groups, step.extents.rows);
  step.source.scales.global = {};
  problem.left = expanded;
  problem.left_format = Format::kNone;
  return step;
}

bool has_tall_groups(const Request& request) {
  return request.tuning.max_sms != 1 && !streams_weights(request.problem.shape);
}

bool can_fuse(const Request& request) {
  constexpr int32_t kFeatureStep = 8;        // what a finisher takes at once
  constexpr int32_t kMaxFeatures = 1 << 29;  // so that a row of pre-activations has under 2^32 bytes
  const Problem& problem = request.problem;
  const ActivationStep& step = request.step;
  if (request.backend != Backend::kSm90 || problem.input_dtype == DType::kFloat32 ||
      !problem.shape.has_products() || step.features % kFeatureStep != 0 || step.features > kMaxFeatures ||
      (request.fusion == Fusion::kGradient && request.tuning.max_sms == 1)) {
    return false;
  }
  // Interleaved halves count as one dense matrix.
  const auto has_octets = [&](const Halves& halves) {
    Matrix whole = halves.gate;
    if (halves.are_interleaved()) whole.column_stride = 1;
    return whole.data == nullptr || whole.has_aligned_rows(step.dtype);
  };
  const std::optional<pipeline::Major> major = major_of(problem, Side::kRight);
  return has_octets(step.pre) && major && (!problem.has_up || major_of(problem, Side::kUp) == major);
}

// A separate gather costs the same for any number of features. Gathered rows cannot be shared between blocks,
// which costs more with each feature, once the groups are large enough for that to matter.
bool is_worth_gathering(const Request& request) {
  constexpr int64_t kMaxMeanActivations = 1 << 20;
  const Shape& shape = request.problem.shape;
  return int64_t{shape.rows} * request.step.features <= kMaxMeanActivations * shape.groups;
}

bool is_served_by(const Request& request, const char* variant) {
  const std::optional<Geometry> operands = geometry_for(request);
  return operands && std::ranges::any_of(kVariants, [&](const Variant& each) {
           return std::strcmp(each.name, variant) == 0 && serves(each, *operands, request) &&
                  (each.geometry.can_gather() || !must_gather(request));
         });
}

int grid_size(const Choice& choice, int sm_count) {
  const Variant& variant = kVariants.at(choice.variant);
  const int cluster_size = variant.geometry.cluster_size;
  const int resident =
      sm_count * (variant.is_portable() ? portable::kBlocksPerSm : variant.geometry.blocks_per_sm());
  return std::min(choice.max_blocks, std::max(resident / cluster_size, 1) * cluster_size);
}

}  // namespace raggedmm::runtime
