#include "runtime/fusion.hpp"

#include <optional>

#include "runtime/operands.hpp"

namespace raggedmm::runtime {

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

}  // namespace raggedmm::runtime
