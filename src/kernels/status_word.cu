#include "kernels/status_word.hpp"

#include <cstdint>

namespace raggedmm {

__device__ uint32_t status_word;  // NOLINT(misc-use-internal-linkage): nvcc would drop it as unused

const void* status_word_symbol() { return &status_word; }

}  // namespace raggedmm
