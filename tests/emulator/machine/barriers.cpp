#include "machine/barriers.hpp"

#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "machine/cluster.hpp"

namespace emulator {
namespace {

struct Meeting {
  int arrived = 0;
  uint64_t count = 0;
  Waiters waiters;

  void join(const char* name, int threads) {
    if (++arrived == threads) {
      arrived = 0;
      ++count;
      waiters.wake();
    } else {
      waiters.wait_until(name, [&, before = count] { return count != before; });
    }
  }
};

struct Barrier {
  const char* name;
  int arrivals, pending;
  int64_t bytes = 0;  // may be negative, if they come before they are expected
  uint32_t parity = 0;
  bool is_phase_seen = true;  // the last complete one, by any thread
  Waiters waiters;

  bool has_completed(uint32_t phase_parity) {
    is_phase_seen |= parity != phase_parity;
    return parity != phase_parity;
  }

  void settle() {
    if (pending > 0 || bytes != 0) return;
    pending = arrivals;
    parity ^= 1;
    is_phase_seen = false;
    waiters.wake();
  }
};

// Shared memory holds only a barrier's index, so that a stray write or a missing init shows.
std::deque<Barrier>& barriers() { return state_of<std::deque<Barrier>, Scope::kCluster>({}); }
constexpr uint64_t kTag = 0xBA221E2'00000000;

Barrier& barrier_at(uint32_t address) {
  uint64_t word = 0;
  std::memcpy(&word, shared_bytes(address, sizeof word), sizeof word);
  require(word - kTag < barriers().size(), "an mbarrier that is not initialised, or was overwritten");
  return barriers()[word - kTag];
}

// From "isa::init(slot.full, ...)" comes "slot.full (stage_ring.cuh)".
const char* name_at(const std::source_location& where) {
  static std::map<std::pair<std::string, uint32_t>, std::string> names;
  std::string& name = names[{where.file_name(), where.line()}];
  if (name.empty()) {
    std::ifstream file(where.file_name());
    std::string line;
    for (uint32_t number = 0; number < where.line(); ++number) std::getline(file, line);
    const size_t start = line.find('(', line.find("init(")) + 1;
    name = line.substr(start, line.find(',', start) - start) + " (" +
           std::filesystem::path(where.file_name()).filename().string() + ")";
  }
  return name.c_str();
}

}  // namespace

void sync_threads(int barrier, int threads) {
  state_of<std::array<Meeting, 16>, Scope::kBlock>().at(barrier).join("bar.sync", threads);
}

void sync_cluster() {
  state_of<Meeting, Scope::kCluster>().join("barrier.cluster", launch().threads * launch().cluster_size);
}

void init_barrier(uint32_t address, int arrivals, const std::source_location& where) {
  const uint64_t word = kTag + barriers().size();
  barriers().push_back({name_at(where), arrivals, arrivals});
  std::memcpy(shared_bytes(address, sizeof word), &word, sizeof word);
}

void arrive(uint32_t address, uint32_t expected_bytes) {
  Barrier& barrier = barrier_at(address);
  if (!barrier.is_phase_seen) throw Fault(std::string("nobody waited for the last phase of ") + barrier.name);
  if (--barrier.pending < 0) throw Fault(std::string("one arrival too many at ") + barrier.name);
  barrier.bytes += expected_bytes;
  barrier.settle();
}

void count_bytes(uint32_t address, uint32_t bytes) {
  Barrier& barrier = barrier_at(address);
  barrier.bytes -= bytes;
  barrier.settle();
}

bool is_complete(uint32_t address, uint32_t parity) { return barrier_at(address).has_completed(parity); }

void wait(uint32_t address, uint32_t parity) {
  Barrier& barrier = barrier_at(address);
  barrier.waiters.wait_until(barrier.name, [&] { return barrier.has_completed(parity); });
}

}  // namespace emulator
