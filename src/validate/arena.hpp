// Host memory that lasts for one call: for the tables of its lists, and for its steps.
#pragma once

#include <array>
#include <cstddef>
#include <memory_resource>
#include <span>

namespace raggedmm {

// Most calls fit in its own bytes. Others borrow blocks that the process keeps, and so allocate only when
// cold.
class Arena : public std::pmr::monotonic_buffer_resource {
 public:
  Arena();

  // Uninitialised.
  template <class Element>
  std::span<Element> new_array(size_t count) {
    return {std::pmr::polymorphic_allocator<Element>(this).allocate(count), count};
  }

 private:
  std::array<std::byte, 12 * size_t{1024}> bytes_;
};

}  // namespace raggedmm
