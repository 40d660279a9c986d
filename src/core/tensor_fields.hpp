// The two fields of a caller's tensor that do not always mean what they hold.
#pragma once

#include <cstdint>

#include "raggedmm/raggedmm.h"

namespace raggedmm {

// While one lives, this thread only plans, so a tensor need not have its memory yet.
class Planning {
 public:
  Planning();
  ~Planning();
  Planning(const Planning&) = delete;
  Planning& operator=(const Planning&) = delete;
};

// For a tensor without data: in a plan, an aligned address that is never read, and else null.
void* stand_in_address(const raggedmm_tensor& tensor);

inline void* address_of(const raggedmm_tensor& tensor) {
  return tensor.data != nullptr ? tensor.data : stand_in_address(tensor);
}

inline int64_t stride_of(const raggedmm_tensor& tensor, int dimension) {
  return tensor.strides[dimension] == RAGGEDMM_BROADCAST ? 0 : tensor.strides[dimension];
}

}  // namespace raggedmm
