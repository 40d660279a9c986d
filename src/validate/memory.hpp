// Where a tensor lies.
#pragma once

#include "raggedmm/raggedmm.h"

namespace raggedmm {

// It has a file of its own, so that the tests' emulator can link another.
bool is_on_gpu(const raggedmm_tensor& tensor);

}  // namespace raggedmm
