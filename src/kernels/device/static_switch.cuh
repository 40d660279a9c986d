// Turns a run-time index into a compile-time one, for code that indexes registers or picks an instruction.
#pragma once

#include <type_traits>

#include "kernels/isa/threads.cuh"

namespace raggedmm::device {

// Calls body(std::integral_constant<int, index>) for an index in [kBegin, kEnd), found by halving.
template <int kBegin, int kEnd, class Body>
RAGGEDMM_DEVICE void static_switch(int index, const Body& body) {
  if constexpr (kEnd - kBegin == 1) {
    body(std::integral_constant<int, kBegin>{});
  } else if (index < (kBegin + kEnd) / 2) {
    static_switch<kBegin, (kBegin + kEnd) / 2>(index, body);
  } else {
    static_switch<(kBegin + kEnd) / 2, kEnd>(index, body);
  }
}

}  // namespace raggedmm::device
