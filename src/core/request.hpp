// A grouped_mm call after validation: what the back ends work from.
#pragma once

#include <cstdint>

#include "core/failure.hpp"
#include "core/problem.hpp"
#include "core/quantized.hpp"
#include "core/sized_structs.hpp"
#include "core/steps.hpp"
#include "core/tensor_checks.hpp"
#include "core/workspace.hpp"
#include "raggedmm/raggedmm.h"

namespace raggedmm {

// The families of GEMM kernels. Each has its own order of summing.
enum class Backend : uint8_t { kSm90, kPortable, kSm100 };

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
  Workspace workspace;
  // For the layer's products on a GPU.
  int32_t* tile_counter = nullptr;  // one that is already zero
  bool starts_early = false;        // see pipeline::Params
  UsedRows used_rows;
  Fusion fusion = Fusion::kNone;
  ActivationStep step;
  Matrix out_scales;                   // for a fused FP8 product, whose `out` takes the activations' codes
  const int32_t* left_rows = nullptr;  // see pipeline::FusedParams

  void set_scales(const Scales& left, const Scales& right) {
    scales.left = left;
    scales.right = right;
    problem.left_format = left.format;
    problem.right_format = right.format;
  }
};

// Checks everything that the host can see, but for the workspace's size, and restates the call as a Problem.
// Its tables, if it has lists, last until this thread's next validation.
Request validate(const raggedmm_grouped_mm_args& args);
Request validate(const raggedmm_grouped_mm_list_args& args);

// What these and the layer have in common.
raggedmm_tuning checked_tuning(const raggedmm_tuning* pointer);
// Checks offs or counts, whichever is given, against the problem's shape, and sets its sizes.
Argument read_sizes(const raggedmm_tensor* offs, const raggedmm_tensor* counts, const Argument& rows,
                    Request& request);

}  // namespace raggedmm
