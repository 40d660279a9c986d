// The emulator's kernels/isa/thread_copies.cuh.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/isa/mbarrier.cuh"
#include "machine/thread_copies.hpp"

namespace raggedmm::isa {

inline void prefetch_line(const void* /*address*/) {}

template <class Element>
Element load_constant(const Element* address) {
  return *address;
}

inline void store_if(bool stores, void* to, const uint32_t (&words)[4]) {
  if (stores) std::memcpy(to, words, sizeof words);
}

inline void copy_or_zero(SharedAddress to, const void* from, bool reads) {
  emulator::start_thread_copy(to, from, 16, reads ? 16 : 0);
}

template <uint32_t kWords>
void copy_words(SharedAddress to, const void* from, uint32_t bytes) {
  emulator::start_thread_copy(to, from, 4 * kWords, bytes);
}

inline void pin(const uint8_t*& /*address*/) {}

inline void commit_thread_copies() { emulator::commit_thread_copies(); }

template <int kPending>
void wait_for_thread_copies_but() {
  emulator::wait_for_thread_copies_but(kPending);
}

inline void wait_for_thread_copies() {
  commit_thread_copies();
  wait_for_thread_copies_but<0>();
}

inline void arrive_after_thread_copies(Barrier& barrier) {
  emulator::arrive_after_thread_copies(shared_address(&barrier));
}

}  // namespace raggedmm::isa
