// The status word: the library's one device global. Kernels get its address as an argument.
#pragma once

namespace raggedmm {

const void* status_word_symbol();

}  // namespace raggedmm
