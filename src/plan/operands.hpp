// How TMA sees a problem's tensors: which of them it can reach, and through what maps. No CUDA is needed
// here.
#pragma once

#include <cstdint>
#include <optional>

#include "core/problem.hpp"
#include "core/request.hpp"
#include "core/tensor_map.hpp"
#include "kernels/gemm/pipeline/geometry.hpp"
#include "kernels/gemm/pipeline/params.hpp"

namespace raggedmm::plan {

enum class Side : uint8_t { kLeft, kRight, kUp };

// The way in which TMA can read an operand, or every matrix of its list, if there is one.
std::optional<pipeline::Major> major_of(const Problem& problem, Side side);

bool is_readable(const Problem& problem, Side side, pipeline::Major major);

// The first matrix of a list that TMA cannot read in the same way as all before it; or zero.
int32_t first_unreadable(const Problem& problem, Side side);

// How the scale loader finds the rows of the weights' scales: see pipeline::Params.
enum class ScaleLayout : uint8_t { kAligned, kSkewed, kUnreadable };
ScaleLayout scale_layout_of(const Request& request);

pipeline::StorePath store_path_of(const Problem& problem);

// For a list, these give a pattern in which the kernel replaces the address, the extents and the strides.
TensorMapSpec operand_map_spec(const Problem& problem, Side side, const pipeline::Geometry& geometry);
// For a streaming kernel.
TensorMapSpec weights_map_spec(const Problem& problem, Side side, int box_lines);
// For the operands of Request::low_rank_part.
TensorMapSpec low_rank_map_spec(const Problem& part, Side side, const pipeline::Geometry& geometry);
TensorMapSpec out_map_spec(const Problem& problem, int box_rows);  // for a path by TMA

}  // namespace raggedmm::plan
