#include "validate/arena.hpp"

#include <bit>
#include <mutex>
#include <new>
#include <utility>

namespace raggedmm {
namespace {

// A stack of free blocks for each power of two. The standard pools do not keep large ones.
class SpareBlocks final : public std::pmr::memory_resource {
  struct Block {
    Block* next;
  };

  void* do_allocate(size_t bytes, size_t /*alignment*/) override {
    constexpr std::align_val_t kAlignment{64};
    const std::scoped_lock lock(mutex_);
    Block*& top = tops_[std::bit_width(bytes)];
    if (top != nullptr) return std::exchange(top, top->next);
    return operator new(size_t{1} << std::bit_width(bytes), kAlignment);
  }

  void do_deallocate(void* block, size_t bytes, size_t /*alignment*/) override {
    const std::scoped_lock lock(mutex_);
    Block*& top = tops_[std::bit_width(bytes)];
    top = new (block) Block{top};
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  std::mutex mutex_;
  std::array<Block*, 64> tops_{};
};

// Never destroyed, as another thread may still be in a call when the process ends.
union Immortal {
  SpareBlocks blocks{};
  ~Immortal() {}  // NOLINT(modernize-use-equals-default): that would delete it
};
constinit Immortal spare;

}  // namespace

Arena::Arena() : monotonic_buffer_resource(&bytes_, sizeof bytes_, &spare.blocks) {}

}  // namespace raggedmm
