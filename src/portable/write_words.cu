#include "portable/write_words.hpp"

#include "isa/threads.cuh"

namespace raggedmm::portable {
namespace {

template <int kCapacity>
__global__ void write_words(const __grid_constant__ WordsParams<kCapacity> params) {
  isa::let_next_kernel_launch();
  isa::wait_for_previous_kernel();
  for (int i = isa::thread_index(); i < params.count; i += kWriteWordsThreads) {
    params.destination[i] = params.words[i];
  }
}

}  // namespace

template <int kCapacity>
const void* write_words_kernel() {
  return reinterpret_cast<const void*>(&write_words<kCapacity>);
}

template const void* write_words_kernel<kFewWords>();
template const void* write_words_kernel<kManyWords>();

}  // namespace raggedmm::portable
