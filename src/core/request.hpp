// A product after validation: what the planner and the back ends work from.
#pragma once

#include <array>
#include <cstdint>

#include "core/problem.hpp"
#include "core/quantized.hpp"
#include "core/steps.hpp"
#include "raggedmm/raggedmm.h"

namespace raggedmm {

// The families of GEMM kernels. Each has its own order of summing.
enum class Backend : uint8_t { kSm90, kPortable, kSm100 };
constexpr const char* name_of(Backend backend) {
  return std::array{"sm90", "portable", "sm100"}[static_cast<int>(backend)];
}

// A second, short product whose sums join a request's own: [rows, rank] by [groups, rank, columns].
struct LowRank {
  int32_t rank = 0;
  Matrix left, right;
  Matrix up;  // if the problem has one
};

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): its fields are grouped by meaning
struct Request {
  Problem problem;
  raggedmm_tuning tuning{};
  bool on_gpu = false;
  int32_t device = 0;
  Backend backend = Backend::kSm90;
  int32_t memory_bus_bits = 0;
  bool sizes_by_value = false;  // problem.sizes points to host memory, even if the operands are on a GPU
  bool transposed = false;      // left is mat_b's transpose, and right is mat_a's
  OperandScales scales;
  LowRank low_rank;
  // For the layer's products on a GPU.
  bool may_skip_variant = false;    // if tuning.variant does not suit this one
  int32_t* tile_counter = nullptr;  // one that is already zero
  bool starts_early = false;        // see pipeline::Params
  bool is_independent = false;      // of the previous product, whose launch it may share
  UsedRows used_rows;
  Fusion fusion = Fusion::kNone;
  ActivationStep step;
  Format out_format = Format::kNone;  // if `out` takes the activations' codes
  Rounding out_rounding = Rounding::kDefault;
  Matrix out_scales;
  const float* out_global_scale = nullptr;
  const int32_t* left_rows = nullptr;  // see pipeline::Params

  void set_scales(const Scales& left, const Scales& right) {
    scales.left = left;
    scales.right = right;
    problem.left_format = left.format;
    problem.right_format = right.format;
  }

  // Its low-rank term, as a product of its own into the same `out`.
  [[nodiscard]] Request low_rank_part() const {
    Request part = *this;
    part.set_scales({}, {});
    part.problem.shape.depth = low_rank.rank;
    part.problem.left = low_rank.left;
    part.problem.right = low_rank.right;
    part.problem.up = low_rank.up;
    part.problem.blocks_lie_across = false;
    part.problem.bias = {};
    part.low_rank = {};
    part.starts_early = false;
    return part;
  }
};

}  // namespace raggedmm
