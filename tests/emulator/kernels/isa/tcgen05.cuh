// The emulator's kernels/isa/tcgen05.cuh.
#pragma once

#include <cstdint>

#include "core/format.hpp"
#include "kernels/isa/mbarrier.cuh"
#include "machine/tcgen05.hpp"

namespace raggedmm::isa {

using TensorAddress = uint32_t;

template <int kGroup, uint32_t kColumns>
void allocate_tensor_memory(TensorAddress& slot_in_shared) {
  emulator::allocate_tensor_memory(kGroup, shared_address(&slot_in_shared), kColumns);
}

template <int kGroup, uint32_t kColumns>
void free_tensor_memory(TensorAddress start) {
  emulator::free_tensor_memory(start, kColumns);
}

inline void fence_tensors_before_sync() {}
inline void fence_tensors_after_sync() {}

template <int kGroup>
void copy_scales(TensorAddress to, uint64_t from, bool issues) {
  if (issues) emulator::start_tensor_copy(kGroup, to, from);
}

struct TensorMma {
  TensorAddress d;
  uint64_t a, b;
  uint32_t instruction;
  bool adds;
  TensorAddress a_scales = 0, b_scales = 0;
};

template <int kGroup, Format kFormat>
void tensor_mma(const TensorMma& mma, bool issues) {
  using enum emulator::TensorMma::Kind;
  emulator::TensorMma own{kGroup,       kF16,         0,       mma.d, mma.a, mma.b, mma.instruction,
                          mma.a_scales, mma.b_scales, mma.adds};
  if constexpr (kFormat == Format::kMxFp8) own.kind = kMxF8F6F4, own.scale_block = 32;
  if constexpr (kFormat == Format::kMxFp4) own.kind = kMxF4, own.scale_block = 32;
  if constexpr (kFormat == Format::kNvFp4) own.kind = kMxF4NvF4, own.scale_block = 16;
  if (issues) emulator::start_tensor_mma(own);
}

template <int kGroup>
void commit_tensor_work(Barrier& barrier, bool issues) {
  if (issues)
    emulator::commit_tensor_work(shared_address(&barrier), kGroup == 1 ? 1 << emulator::self().rank : 0b11);
}

inline void start_tensor_load(float (&d)[32], TensorAddress from) { emulator::start_tensor_load(d, from); }
inline void wait_for_tensor_load(float (& /*d*/)[32]) { emulator::wait_for_tensor_loads(); }

}  // namespace raggedmm::isa
