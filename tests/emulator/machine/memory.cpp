// Makes PyTorch's CPU tensors stand for tensors on the emulated GPU.
#include "validate/memory.hpp"

#include <malloc.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "machine/cluster.hpp"

// The linker then leaves out the library's own.
bool raggedmm::is_on_gpu(const raggedmm_tensor& tensor) { return tensor.memory != RAGGEDMM_BY_VALUE; }

// PyTorch allocates with this. Its tensors become as aligned as a GPU's, and start as poison.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int posix_memalign(void** memory, size_t alignment, size_t bytes) noexcept {
  constexpr size_t kGpuAlignment = 512;
  *memory = memalign(std::max(alignment, kGpuAlignment), bytes);
  if (*memory == nullptr) return ENOMEM;
  std::memset(*memory, emulator::kPoison, bytes);
  return 0;
}
