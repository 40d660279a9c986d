// The emulator's kernels/isa/mbarrier.cuh. Whoever an arrival frees may run before the thread that arrived
// goes on.
#pragma once

#include <cstdint>
#include <cstring>
#include <source_location>

#include "kernels/isa/memory.cuh"
#include "machine/barriers.hpp"

namespace raggedmm::isa {

struct Barrier {
  uint64_t state;
};

inline void init(Barrier& barrier, int arrivals,
                 const std::source_location& where = std::source_location::current()) {
  emulator::init_barrier(shared_address(&barrier), arrivals, where);
}

template <int kCount>
void init(Barrier (&barriers)[kCount], int arrivals,
          const std::source_location& where = std::source_location::current()) {
  for (Barrier& barrier : barriers) init(barrier, arrivals, where);
}

inline void fence_barrier_init() {}

inline void arrive_expecting_in_block(Barrier& barrier, uint32_t bytes, int rank) {
  emulator::arrive(address_in_block(&barrier, rank), bytes);
  emulator::yield();
}
inline void arrive_expecting(Barrier& barrier, uint32_t bytes) {
  arrive_expecting_in_block(barrier, bytes, emulator::self().rank);
}
inline void arrive_in_block(Barrier& barrier, int rank, bool arrives) {
  if (arrives) arrive_expecting_in_block(barrier, 0, rank);
}
inline void arrive(Barrier& barrier, bool arrives = true) {
  arrive_in_block(barrier, emulator::self().rank, arrives);
}

inline void send_to_block(const void* destination, const int32_t* words, Barrier& barrier, int rank) {
  const SharedAddress to = address_in_block(destination, rank);
  const std::array message{words[0], words[1], words[2], words[3]};
  std::memset(emulator::shared_bytes(to, sizeof message), emulator::kPoison, sizeof message);
  emulator::defer(emulator::Engine::kThreadCopies, nullptr, [=, counter = address_in_block(&barrier, rank)] {
    std::memcpy(emulator::shared_bytes(to, sizeof message), message.data(), sizeof message);
    emulator::count_bytes(counter, sizeof message);
  });
}

inline bool is_complete(Barrier& barrier, uint32_t parity) {
  return emulator::is_complete(shared_address(&barrier), parity);
}
inline bool try_wait(Barrier& barrier, uint32_t parity, bool asks) {
  return asks && is_complete(barrier, parity);
}
inline void wait(Barrier& barrier, uint32_t parity) { emulator::wait(shared_address(&barrier), parity); }

}  // namespace raggedmm::isa
