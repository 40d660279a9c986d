// How a GPU call will run: a pure function of its sizes, layouts and tuning. Group sizes play no part, since
// only the GPU knows them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/request.hpp"
#include "core/schedule.hpp"
#include "core/tensor_map.hpp"
#include "sm90/params.hpp"

namespace raggedmm::runtime {

struct OperandChoice {
  bool needs_copy = false;
  int32_t l2_promotion_bytes = 0;
  CachePolicy policy = CachePolicy::kEvictNormal;
};

struct Choice {
  OperandChoice left, right;
  int variant = -1;  // its index in kVariants; none if an operand needs a copy
  TileShape tile_shape;
  sm90::StorePath store_path = sm90::StorePath::kScatter;
  CachePolicy out_policy = CachePolicy::kEvictNormal;
  bool draws_tiles = false;  // from a counter, rather than round robin
  // The workspace holds the tile counter, and then any sizes that were passed by value.
  int32_t workspace_words = 0;

  [[nodiscard]] size_t workspace_bytes() const { return workspace_words * sizeof(int32_t); }
};

inline constexpr int kWordsBeforeSizes = 1;

Choice choose(const Request& request);

// The blocks to launch on a GPU with this many SMs.
int grid_size(const Request& request, const Choice& choice, int sm_count);

}  // namespace raggedmm::runtime
