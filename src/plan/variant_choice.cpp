#include "plan/variant_choice.hpp"

#include <algorithm>
#include <optional>
#include <string>

#include "core/failure.hpp"
#include "kernels/gemm/variants.hpp"
#include "plan/expansion.hpp"
#include "plan/operands.hpp"

namespace raggedmm::plan {
namespace {

using pipeline::Method;

// FP32 has one kernel for all GPUs. On Blackwell, FP32 scales along the reduction take the portable kernels,
// which apply them to the sums rather than round them.
Backend backend_for(const Request& request) {
  const Problem& problem = request.problem;
  const bool lacks_kernel = request.backend == Backend::kSm100 &&
                            (has_fp32_scales(problem.left_format) ||
                             (has_fp32_scales(problem.right_format) && !problem.blocks_lie_across));
  return lacks_kernel || problem.input_dtype == DType::kFloat32 ? Backend::kPortable : request.backend;
}

bool has_rough_edges(const Problem& problem) {
  const int32_t piece = has_fp32_scales(problem.left_format) ? kTmaAlignment : kOctet;
  return (problem.shape.columns % 2 != 0 && !problem.has_up) || problem.shape.depth % piece != 0 ||
         !problem.shape.has_products();
}

EnumSet<Extra> extras_of(const Request& request) {
  const Problem& problem = request.problem;
  EnumSet<Extra> extras;
  extras.add(Extra::kLists, problem.has_lists())
      .add(Extra::kLowRank, request.low_rank.rank > 0)
      .add(Extra::kScale, problem.scale != 1)
      .add(Extra::kRoughEdges, has_rough_edges(problem));
  if (request.fusion == Fusion::kNone)
    return extras.add(Extra::kAnyOutput, store_path_of(problem) != pipeline::StorePath::k16Bit);
  if (request.fusion == Fusion::kGradient) return extras;
  return extras.add(Extra::kGather, request.left_rows != nullptr || problem.sizes.are_ids);
}

int largest_cluster(const Abilities& abilities, const Request& request) {
  const bool shares_scales = abilities.streams && request.out_format != Format::kNone;
  return shares_scales ? kFp8Block / (streaming::kStrips * streaming::kStripFeatures)
                       : abilities.cluster_size;
}

bool fits(const Abilities& abilities, const Request& request) {
  return request.tuning.max_sms == 0 || request.tuning.max_sms >= largest_cluster(abilities, request);
}

std::string names_that_serve(const Needs& needs) {
  std::string names;
  for (const Variant& variant : kVariants) {
    if (variant.abilities.serve(needs)) names += std::string(names.empty() ? "" : " or ") + variant.name;
  }
  return names;
}

// Null if there is none, or it may be skipped.
const Variant* forced_variant(const Request& request, const Needs& needs) {
  const raggedmm_tuning& tuning = request.tuning;
  if (tuning.variant == nullptr) return nullptr;
  const Variant* variant = find_variant(tuning.variant);
  if (variant == nullptr || !variant->abilities.serve(needs)) {
    RAGGEDMM_REQUIRE(request.may_skip_variant, "tuning.variant is '%.64s', expected %s for these operands",
                     tuning.variant, names_that_serve(needs).c_str());
    RAGGEDMM_REQUIRE(variant != nullptr, "tuning.variant is '%.64s', expected the name of a variant",
                     tuning.variant);
    return nullptr;
  }
  RAGGEDMM_REQUIRE(fits(variant->abilities, request), "tuning.max_sms is %d, expected at least %d for %s",
                   tuning.max_sms, largest_cluster(variant->abilities, request), variant->name);
  return variant;
}

bool wants_tall_tiles(const Shape& shape, const Needs& needs) {
  if (needs.backend == Backend::kPortable) return has_mean_rows_over(shape, portable::kShortRows);
  return needs.method == Method::kFp8 && !streams_weights(shape);
}

bool wants_cta_pair(const Problem& problem, const Needs& needs) {
  constexpr int64_t kMaxDeepRows = 32;  // of the kernel for 4-bit weights whose tiles are short
  if (pipeline::expands_4_bits(needs.method)) return has_mean_rows_over(problem.shape, kMaxDeepRows);
  // Sharing `left` between two blocks pays as soon as it is a fair part of the traffic.
  return !streams_weights(problem.shape) && problem.shape.columns > columns_in_block(problem);
}

// Each block of a streaming kernel walks through all groups for its tiles, which takes long if they are many.
bool streams_4_bits_faster(const Request& request, const Needs& needs) {
  constexpr int32_t kMostGroups = 128;
  const Scales& weights = request.scales.right;
  return pipeline::expands_4_bits(needs.method) && weights.is_prepared && !weights.has_zero_points() &&
         request.problem.shape.groups <= kMostGroups;
}

const Variant* fastest_variant(const Request& request, const Needs& needs) {
  const bool is_tall = wants_tall_tiles(request.problem.shape, needs);
  const int cluster_size = wants_cta_pair(request.problem, needs) ? 2 : 1;
  const bool streams = wants_streaming(request, needs);
  const auto score = [&](const Abilities& own) {
    if (own.streams) return streams ? 4 : -1;
    return (own.is_tall == is_tall ? 2 : 0) + (own.cluster_size == cluster_size ? 1 : 0);
  };
  const Variant* best = nullptr;
  for (const Variant& variant : kVariants) {
    const Abilities& own = variant.abilities;
    if (own.serve(needs) && fits(own, request) && (best == nullptr || score(own) > score(best->abilities)))
      best = &variant;
  }
  return best;
}

}  // namespace

Needs needs_of(const Request& request, pipeline::Major left, pipeline::Major right) {
  const Problem& problem = request.problem;
  Needs needs{.backend = backend_for(request),
              .dtype = problem.input_dtype,
              .layout = layout_of(left, right, problem.shape.split == Split::kDepth),
              .method = method_of(must_expand_left(request) ? Format::kNone : problem.left_format,
                                  problem.right_format),
              .fusion = request.fusion,
              .out_format = request.out_format,
              .features = request.step.features,
              .extras = extras_of(request)};
  // Hopper's kernels for these are CTA pairs, and the first have one epilogue. It has none for an MXFP8
  // weight gradient.
  const bool has_only_pairs = problem.blocks_lie_across || needs.method == Method::kNibblesToFp8 ||
                              (needs.method != Method::kPlain && needs.layout == GemmLayout::kWgrad);
  if (has_only_pairs && !has_variant(request, needs)) needs.backend = Backend::kPortable;
  return needs;
}

bool has_variant(const Request& request) {
  const std::optional<pipeline::Major> left = major_of(request.problem, Side::kLeft);
  const std::optional<pipeline::Major> right = major_of(request.problem, Side::kRight);
  return left && right && has_variant(request, needs_of(request, *left, *right));
}

bool has_variant(const Request& request, const Needs& needs) {
  return std::ranges::any_of(kVariants, [&](const Variant& each) {
    return each.abilities.serve(needs) && fits(each.abilities, request);
  });
}

const Abilities* fastest_abilities(const Request& request, const Needs& needs) {
  const Variant* variant = fastest_variant(request, needs);
  return variant == nullptr ? nullptr : &variant->abilities;
}

bool wants_streaming(const Request& request, const Needs& needs) {
  // It wins by what it fuses and by starting early. For these, the other kernels are slower even so.
  const bool always_wins = needs.method == Method::kExpandBytes || needs.method == Method::kNibblesToFp8;
  if (request.fusion == Fusion::kNone && !request.starts_early && !always_wins &&
      !streams_4_bits_faster(request, needs))
    return false;
  const int64_t for_others = pipeline::expands_4_bits(needs.method) ? 4 : 6;
  return !has_mean_rows_over(request.problem.shape,
                             always_wins || needs.method == Method::kFp8 ? 16 : for_others);
}

int choose_variant(const Request& request, const Needs& needs) {
  const Variant* variant = forced_variant(request, needs);
  if (variant == nullptr) variant = fastest_variant(request, needs);
  if (variant == nullptr) fail(RAGGEDMM_RUNTIME_ERROR, "no kernel serves these operands, which is a bug");
  return static_cast<int>(variant - kVariants.data());
}

int32_t likely_rows(const Shape& shape) { return shape.likely_rows > 0 ? shape.likely_rows : shape.rows; }

bool has_mean_rows_over(const Shape& shape, int64_t rows) {
  return shape.split == Split::kRows ? likely_rows(shape) > rows * shape.groups : shape.rows > rows;
}

bool streams_weights(const Shape& shape) {
  return shape.split != Split::kDepth && !has_mean_rows_over(shape, 16);
}

bool is_block_scaled(const Request& request) {
  return request.backend == Backend::kSm100 && has_byte_scales(request.problem.left_format) &&
         !request.scales.left.is_prepared && !request.scales.right.is_prepared;
}

bool are_scales_readable(const Request& request) {
  return scale_layout_of(request) != ScaleLayout::kUnreadable;
}

int32_t columns_in_block(const Problem& problem) {
  return (problem.has_up ? 1 : pipeline::kStrips) * pipeline::kStripColumns;
}

}  // namespace raggedmm::plan
