// One cluster of an emulated GPU. Each thread is a fiber, which runs until it must wait.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace emulator {

inline constexpr int kLanes = 32;
inline constexpr uint8_t kPoison = 0xFF;  // NaN in every format that has one

// What a kernel did wrong. It ends the launch.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const char* complaint) {
  if (!holds) throw Fault(complaint);
}

struct Launch {
  const void* function;
  const void* argument;
  int blocks, threads, shared_bytes, cluster_size;
};

// Runs the clusters one after another. The seed decides every order that the hardware leaves open.
void run(const Launch& launch, uint64_t seed);

// A thread of the running cluster.
struct Place {
  int thread = 0, rank = 0, block = 0;

  [[nodiscard]] int lane() const { return thread % kLanes; }
  [[nodiscard]] int warp() const { return thread / kLanes; }
};

const Launch& launch();
const Place& self();

// A shared address has its block's rank above this bit, and the first usable byte is not at zero.
inline constexpr int kRankShift = 24;
inline constexpr uint32_t kSharedStart = 1024;

inline int rank_of(uint32_t address) { return static_cast<int>(address >> kRankShift); }
inline uint32_t in_block(uint32_t address, int rank) {
  return address % (1 << kRankShift) | rank << kRankShift;
}

// It faults outside a block's memory, and once the block has exited.
uint8_t* shared_bytes(uint32_t address, size_t count);
uint32_t shared_address(const void* pointer);

// Threads that wait for the same thing.
class Waiters {
 public:
  // A deadlock quotes `reason`.
  template <class Condition>
  void wait_until(const char* reason, const Condition& condition) {
    while (!condition()) sleep(reason);
  }
  void wake();

 private:
  void sleep(const char* reason);

  std::vector<int> threads_;
};

// Lets anything else run first.
void yield();

// Work that finishes later. An engine finishes its work in any order, but for what has the same `sequence`.
enum class Engine : uint8_t { kLoads, kStores, kThreadCopies, kTensorCores, kCount };
void defer(Engine engine, const void* sequence, std::function<void()> finish);

// A whole warp's instruction. Once every lane has come with its own operands, one of them executes it for
// all.
void meet(const char* instruction, void* own, const std::function<void(void* const*)>& execute);

template <class Operands, class Execute>
void together(const char* instruction, Operands& own, const Execute& execute) {
  meet(instruction, &own, [&](void* const* all) {
    execute(std::span<Operands* const, kLanes>(reinterpret_cast<Operands* const*>(all), kLanes));
  });
}

inline void converge(const char* instruction) {
  meet(instruction, nullptr, [](void* const* /*all*/) {});
}

// The state of one unit, such as the TMA, for each thread, warp or block. A new cluster finds it fresh.
enum class Scope : uint8_t { kThread, kWarp, kBlock, kCluster };
size_t index_in(Scope scope, const Place& place);
size_t count_in(Scope scope);
uint64_t cluster_serial();

template <class State, Scope kScope>
State& state_of(const Place& place = self()) {
  static std::vector<State> states;
  static uint64_t serial = 0;
  if (serial != cluster_serial()) {
    serial = cluster_serial();
    states.clear();
    states.resize(count_in(kScope));
  }
  return states[index_in(kScope, place)];
}

// A check to make when the running block's last thread has exited.
void at_block_exit(std::function<void()> check);

}  // namespace emulator
