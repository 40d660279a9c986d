#include "machine/cluster.hpp"

#include <algorithm>
#include <bit>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <deque>
#include <map>
#include <numeric>
#include <optional>
#include <random>
#include <utility>

namespace emulator {
namespace {

using boost::context::fiber;

constexpr size_t kEngines = static_cast<size_t>(Engine::kCount);
constexpr size_t kSharedAlignment = 1024;

struct Thread {
  Place place;
  fiber own;
  const char* reason = nullptr;  // for which it sleeps
};

struct Warp {
  uint32_t runnable = ~0U;  // a bit for each lane
  const char* instruction = nullptr;
  std::array<void*, kLanes> operands{};
  int arrived = 0;
  uint64_t meetings = 0;
  Waiters waiters;
};

struct Block {
  struct alignas(kSharedAlignment) Page {
    std::array<uint8_t, kSharedAlignment> bytes;
  };
  std::vector<Page> shared;
  int threads_alive = 0;
  std::vector<std::function<void()>> exit_checks;
};

struct Work {
  const void* sequence;
  std::function<void()> finish;
};

// Warps and engines have priorities, and the highest that can go on does. So some get far ahead of others,
// which taking turns at random would seldom allow. Most engines are last of all: their work finishes only
// when nothing else can happen.
class Cluster {
 public:
  Cluster(const Launch& launch, int first_block, std::mt19937_64& random)
      : launch(launch),
        blocks(launch.cluster_size),
        threads(static_cast<size_t>(launch.threads) * launch.cluster_size),
        warps(threads.size() / kLanes),
        random_(random),
        priorities_(warps.size() + kEngines) {
    Block::Page poison{};
    poison.bytes.fill(kPoison);
    for (Block& block : blocks) {
      block.shared.assign(launch.shared_bytes / kSharedAlignment + 1, poison);
      block.threads_alive = launch.threads;
    }
    for (int index = 0; Thread& thread : threads) {
      const int rank = index / launch.threads;
      thread.place = {index++ % launch.threads, rank, first_block + rank};
      thread.own = start_fiber();
    }
    for (size_t actor = 0; actor < priorities_.size(); ++actor) draw_priority(actor);
  }

  void run() {
    constexpr uint64_t kMeanTurnsAtOnePriority = 200;
    for (std::optional<size_t> actor; (actor = next_actor());) {
      *actor < warps.size() ? step_warp(*actor) : step_engine(work[*actor - warps.size()]);
      if (random_() % kMeanTurnsAtOnePriority == 0) draw_priority(*actor);
    }
    if (std::ranges::any_of(blocks, &Block::threads_alive)) throw Fault(describe_deadlock());
  }

  void suspend() { scheduler_ = std::move(scheduler_).resume(); }

  const Launch& launch;
  std::vector<Block> blocks;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::array<std::deque<Work>, kEngines> work;
  int running = 0;  // a thread

 private:
  fiber start_fiber() {
    constexpr size_t kStackBytes = size_t{96} << 10;
    static boost::context::pooled_fixedsize_stack stacks(kStackBytes);
    return {std::allocator_arg, stacks, [this](fiber&& scheduler) {
              scheduler_ = std::move(scheduler);
              try {
                reinterpret_cast<void (*)(const void*)>(const_cast<void*>(launch.function))(launch.argument);
              } catch (const Fault& fault) {
                fault_ = fault.what();
              }
              return std::move(scheduler_);
            }};
  }

  void draw_priority(size_t actor) {
    const bool is_last = actor >= warps.size() && random_() % 3 != 0;
    priorities_[actor] = random_() >> (is_last ? 48 : 0);
  }

  [[nodiscard]] std::optional<size_t> next_actor() const {
    std::optional<size_t> best;
    for (size_t actor = 0; actor < priorities_.size(); ++actor) {
      const bool can_go =
          actor < warps.size() ? warps[actor].runnable != 0 : !work[actor - warps.size()].empty();
      if (can_go && (!best || priorities_[actor] > priorities_[*best])) best = actor;
    }
    return best;
  }

  void step_warp(size_t index) {
    const auto order = static_cast<int>(random_() % kLanes);
    for (int turn = 0; turn < kLanes; ++turn) {
      const int lane = turn ^ order;
      if ((warps[index].runnable >> lane & 1) == 0) continue;
      running = static_cast<int>(index) * kLanes + lane;
      Thread& thread = threads[running];
      thread.own = std::move(thread.own).resume();
      if (fault_) throw Fault(name_of(thread.place) + ": " + *fault_);
      if (thread.own) continue;
      warps[index].runnable &= ~(1U << lane);
      if (Block& block = blocks[thread.place.rank]; --block.threads_alive == 0) {
        for (const auto& check : block.exit_checks) check();
      }
    }
  }

  void step_engine(std::deque<Work>& queue) {
    constexpr size_t kWindow = 16;
    auto chosen = queue.begin() + static_cast<int>(random_() % std::min(queue.size(), kWindow));
    if (chosen->sequence != nullptr) chosen = std::ranges::find(queue, chosen->sequence, &Work::sequence);
    const auto finish = std::move(chosen->finish);
    queue.erase(chosen);
    finish();
  }

  static std::string name_of(const Place& place) {
    return "warp " + std::to_string(place.warp()) + " of block " + std::to_string(place.block);
  }

  [[nodiscard]] std::string describe_deadlock() const {
    std::map<std::string, Place> first_to_wait;
    for (const Thread& thread : threads) {
      if (thread.own) first_to_wait.emplace(thread.reason, thread.place);
    }
    std::string text = "deadlock";
    for (const auto& [reason, place] : first_to_wait) text += "; " + name_of(place) + " waits for " + reason;
    return text;
  }

  std::mt19937_64& random_;
  std::vector<uint64_t> priorities_;  // of the warps, and then of the engines
  fiber scheduler_;
  std::optional<std::string> fault_;
};

Cluster* cluster = nullptr;
uint64_t serial = 0;

}  // namespace

void run(const Launch& launch, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<int> order(launch.blocks / launch.cluster_size);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  for (const int index : order) {
    Cluster own(launch, index * launch.cluster_size, random);
    cluster = &own;
    ++serial;
    own.run();
    cluster = nullptr;
  }
}

const Launch& launch() { return cluster->launch; }
const Place& self() { return cluster->threads[cluster->running].place; }

uint8_t* shared_bytes(uint32_t address, size_t count) {
  const uint32_t offset = in_block(address, 0) - kSharedStart;
  require(rank_of(address) < launch().cluster_size &&
              offset + count <= static_cast<size_t>(launch().shared_bytes),
          "an access outside shared memory");
  Block& block = cluster->blocks[rank_of(address)];
  require(block.threads_alive > 0, "an access to the shared memory of a block that has exited");
  return reinterpret_cast<uint8_t*>(block.shared.data()) + offset;
}

uint32_t shared_address(const void* pointer) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) -
                           reinterpret_cast<uintptr_t>(cluster->blocks[self().rank].shared.data());
  require(std::cmp_less_equal(offset, launch().shared_bytes), "a pointer that is not to shared memory");
  return in_block(kSharedStart + offset, self().rank);
}

void Waiters::sleep(const char* reason) {
  threads_.push_back(cluster->running);
  cluster->threads[cluster->running].reason = reason;
  cluster->warps[cluster->running / kLanes].runnable &= ~(1U << self().lane());
  cluster->suspend();
}

void Waiters::wake() {
  for (const int thread : threads_) cluster->warps[thread / kLanes].runnable |= 1U << thread % kLanes;
  threads_.clear();
}

void yield() { cluster->suspend(); }

void defer(Engine engine, const void* sequence, std::function<void()> finish) {
  cluster->work[static_cast<size_t>(engine)].push_back({sequence, std::move(finish)});
}

void meet(const char* instruction, void* own, const std::function<void(void* const*)>& execute) {
  Warp& warp = cluster->warps[cluster->running / kLanes];
  if (warp.arrived > 0 && warp.instruction != instruction &&
      std::string_view(warp.instruction) != instruction)
    throw Fault(std::string("some lanes are at ") + instruction + ", and some at " + warp.instruction);
  warp.instruction = instruction;
  warp.operands[self().lane()] = own;
  if (++warp.arrived < kLanes) {
    warp.waiters.wait_until(instruction, [&, before = warp.meetings] { return warp.meetings != before; });
    return;
  }
  execute(warp.operands.data());
  warp.arrived = 0;
  ++warp.meetings;
  warp.waiters.wake();
}

size_t index_in(Scope scope, const Place& place) {
  const size_t thread = place.rank * launch().threads + place.thread;
  return std::array<size_t, 4>{thread, thread / kLanes, static_cast<size_t>(place.rank),
                               0}[static_cast<int>(scope)];
}

size_t count_in(Scope scope) { return index_in(scope, cluster->threads.back().place) + 1; }

uint64_t cluster_serial() { return serial; }

void at_block_exit(std::function<void()> check) {
  cluster->blocks[self().rank].exit_checks.push_back(std::move(check));
}

}  // namespace emulator
