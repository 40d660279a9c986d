// How a GPU call will run: a pure function of its target, sizes, layouts and tuning. Group sizes play no
// part, since only the GPU knows them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/request.hpp"
#include "core/schedule.hpp"
#include "core/tensor_map.hpp"
#include "kernels/gemm/pipeline/params.hpp"

namespace raggedmm::plan {

struct OperandChoice {
  bool needs_copy = false;
  bool is_k_major = false;  // for a portable kernel, which takes either
  int32_t l2_promotion_bytes = 0;
  CachePolicy policy = CachePolicy::kEvictNormal;
};

struct Choice {
  OperandChoice left, right;
  int variant = -1;  // its index in kVariants; none if an operand needs a copy
  TileShape tile_shape;
  pipeline::StorePath store_path = pipeline::StorePath::kScatter;
  bool loads_old_output = false;
  CachePolicy out_policy = CachePolicy::kEvictNormal;
  bool draws_tiles = false;  // from a counter, rather than round robin
  bool are_scales_skewed = false;
  pipeline::ScaleStaging staging;
  int32_t cluster_size = 1;
  int32_t strips = 0;      // of a streaming kernel's block
  int32_t max_blocks = 0;  // on a GPU with enough SMs
  // The workspace holds the slots of tensor maps, if there are lists, and then the launch header.
  size_t slot_bytes = 0;
  size_t header_bytes = 0;

  [[nodiscard]] size_t workspace_bytes() const { return slot_bytes + header_bytes; }
};

Choice choose(const Request& request);

// The blocks to launch on a GPU with this many SMs.
int grid_size(const Choice& choice, int sm_count);

}  // namespace raggedmm::plan
