#include "validate/memory.hpp"

namespace raggedmm {

bool is_on_gpu(const raggedmm_tensor& tensor) { return tensor.memory == RAGGEDMM_CUDA; }

}  // namespace raggedmm
