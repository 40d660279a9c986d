#include "plan/fusion.hpp"

#include <optional>

#include "kernels/gemm/variants.hpp"
#include "plan/operands.hpp"
#include "plan/variant_choice.hpp"

namespace raggedmm::plan {
namespace {

// None if its tensors lie where no fused kernel could reach them.
std::optional<Needs> fused_needs(const Request& request) {
  constexpr int32_t kMaxFeatures = 1 << 29;  // so that a row of pre-activations has under 2^32 bytes
  const Problem& problem = request.problem;
  const ActivationStep& step = request.step;
  if (!request.on_gpu || !problem.shape.has_products() || step.features > kMaxFeatures) return std::nullopt;
  Matrix pre = step.pre.gate;
  if (step.pre.are_interleaved()) pre.column_stride = 1;  // the halves count as one dense matrix
  const std::optional<pipeline::Major> right = major_of(problem, Side::kRight);
  if ((pre.data != nullptr && !pre.has_aligned_rows(step.dtype)) || !right || !are_scales_readable(request) ||
      (problem.has_up && major_of(problem, Side::kUp) != right)) {
    return std::nullopt;
  }
  return needs_of(request, pipeline::Major::kK, *right);
}

// Null unless tuning.variant serves these needs.
const Abilities* forced_abilities(const Request& request, const Needs& needs) {
  const Variant* forced = find_variant(request.tuning.variant);
  return forced != nullptr && forced->abilities.serve(needs) ? &forced->abilities : nullptr;
}

// The portable gradient has only tall tiles, as has the FP8 kernel that does not stream. Those that expand
// have one epilogue warp, which short tiles and short reductions would wait for. Beside MXFP4 by FP8, that
// warp takes issue slots that the mainloop needs.
bool is_worth_fusing(const Request& request, const Needs& needs, const Abilities& fastest) {
  if (needs.backend == Backend::kSm100) return true;
  if (needs.backend == Backend::kPortable)
    return fastest.is_tall == has_mean_rows_over(request.problem.shape, portable::kShortRows);
  if (fastest.streams) return wants_streaming(request, needs);
  const Problem& problem = request.problem;
  if (needs.method == pipeline::Method::kFp8) {
    const bool has_long_epilogue = problem.bias.data != nullptr || !has_square_blocks(problem.right_format);
    return has_long_epilogue ? has_mean_rows_over(problem.shape, 48) : !streams_weights(problem.shape);
  }
  if (needs.method == pipeline::Method::kNibblesToFp8) return false;
  constexpr int32_t kLongestShortDepth = 2048;
  return needs.method == pipeline::Method::kPlain ||
         (has_mean_rows_over(problem.shape, 64) && problem.shape.depth > kLongestShortDepth);
}

// Whether quantizing the activations would take a product off the kernel that suits its groups.
bool is_better_without_quantizing(const Request& request, const Needs& needs) {
  Needs plain = needs;
  plain.out_format = Format::kNone;
  const Abilities* other = fastest_abilities(request, plain);
  return fastest_abilities(request, needs)->streams && other != nullptr && !other->streams;
}

// A separate gather costs the same for any number of features. Gathered rows cannot be shared between blocks,
// which costs more with each feature, once the groups are large enough for that to matter.
bool is_worth_gathering(const Request& request, const Needs& needs, const Abilities& fastest) {
  if (fastest.streams) return wants_streaming(request, needs);
  constexpr int64_t kMaxMeanActivations = 1 << 20;
  const Shape& shape = request.problem.shape;
  return int64_t{likely_rows(shape)} * request.step.features <= kMaxMeanActivations * shape.groups;
}

}  // namespace

bool fuses(const Request& request, raggedmm_fusion wish) {
  const std::optional<Needs> needs = fused_needs(request);
  if (wish == RAGGEDMM_DO_NOT_FUSE || !needs || !has_variant(request, *needs)) return false;
  if (forced_abilities(request, *needs) != nullptr) return true;
  return wish == RAGGEDMM_FUSE ? !is_better_without_quantizing(request, *needs)
                               : is_worth_fusing(request, *needs, *fastest_abilities(request, *needs));
}

bool gathers(const Request& request, raggedmm_fusion wish) {
  std::optional<Needs> needs = fused_needs(request);
  if (wish == RAGGEDMM_DO_NOT_FUSE || !needs || request.problem.has_lists()) return false;
  // The narrow rows come from the same kernel, as the pre-activations of a step that does no more.
  if (request.low_rank.rank % kOctet != 0) return false;
  const Abilities* forced = forced_abilities(request, *needs);
  needs->extras.add(Extra::kGather);
  if (!has_variant(request, *needs)) return false;
  return wish == RAGGEDMM_FUSE ||
         (forced != nullptr ? forced->serve(*needs)
                            : is_worth_gathering(request, *needs, *fastest_abilities(request, *needs)));
}

}  // namespace raggedmm::plan
