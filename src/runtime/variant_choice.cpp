#include "runtime/variant_choice.hpp"

#include <algorithm>
#include <cstring>
#include <string>

#include "core/failure.hpp"
#include "runtime/operands.hpp"
#include "runtime/variants.hpp"

namespace raggedmm::runtime {
namespace {

using pipeline::Geometry;
using pipeline::Method;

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

}  // namespace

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

int choose_variant(const Request& request, const Geometry& operands) {
  return request.tuning.variant != nullptr ? forced_variant(request, operands)
                                           : best_variant(request, operands);
}

bool is_served_by(const Request& request, const char* variant) {
  const std::optional<Geometry> operands = geometry_for(request);
  return operands && std::ranges::any_of(kVariants, [&](const Variant& each) {
           return std::strcmp(each.name, variant) == 0 && serves(each, *operands, request) &&
                  (each.geometry.can_gather() || !must_gather(request));
         });
}

bool has_mean_rows_over(const Shape& shape, int64_t rows) {
  return shape.rows > rows * (shape.split == Split::kRows ? shape.groups : 1);
}

bool streams_weights(const Shape& shape) {
  return shape.split != Split::kDepth && !has_mean_rows_over(shape, 16);
}

bool has_tall_groups(const Request& request) {
  return request.tuning.max_sms != 1 && !streams_weights(request.problem.shape);
}

bool is_block_scaled(const Request& request) {
  return request.backend == Backend::kSm100 && has_byte_scales(request.problem.left_format) &&
         !request.scales.left.is_prepared && !request.scales.right.is_prepared;
}

bool are_scales_readable(const Request& request) {
  return scale_layout_of(request.scales.right, request.problem.shape) != ScaleLayout::kUnreadable;
}

int32_t columns_in_block(const Problem& problem) {
  return (problem.has_up ? 1 : pipeline::kStrips) * pipeline::kStripColumns;
}

}  // namespace raggedmm::runtime
