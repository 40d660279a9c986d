#include "machine/thread_copies.hpp"

#include <cstring>
#include <utility>

#include "machine/barriers.hpp"
#include "machine/groups.hpp"

namespace emulator {
namespace {

struct Copy {
  uint32_t to;
  const void* from;
  uint32_t size, count;
};

struct ThreadCopies {
  std::vector<Copy> started;
  Groups groups;

  void send() {
    groups.add(Engine::kThreadCopies, this, [copies = std::exchange(started, {})] {
      for (const Copy& copy : copies) {
        uint8_t* to = shared_bytes(copy.to, copy.size);
        std::memset(to, 0, copy.size);
        if (copy.count > 0) std::memcpy(to, copy.from, copy.count);
      }
    });
  }
};

ThreadCopies& own_copies() { return state_of<ThreadCopies, Scope::kThread>(); }

}  // namespace

void start_thread_copy(uint32_t to, const void* from, uint32_t size, uint32_t count) {
  require(count <= size && to % size == 0 && (count == 0 || reinterpret_cast<uintptr_t>(from) % size == 0),
          "a cp.async that is misaligned, or reads more than it writes");
  std::memset(shared_bytes(to, size), kPoison, size);
  own_copies().started.push_back({to, from, size, count});
}

void commit_thread_copies() {
  own_copies().send();
  own_copies().groups.commit();
}

void wait_for_thread_copies_but(size_t latest) {
  own_copies().groups.wait_for_all_but(latest, "cp.async.wait_group");
}

void arrive_after_thread_copies(uint32_t barrier) {
  ThreadCopies& own = own_copies();
  own.send();
  own.groups.add(Engine::kThreadCopies, &own, [barrier] { arrive(barrier); });
}

}  // namespace emulator
