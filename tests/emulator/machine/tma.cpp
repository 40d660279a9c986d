#include "machine/tma.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "machine/barriers.hpp"

namespace emulator {
namespace {

constexpr uint32_t kPiece = 16;

struct MapUse {
  int copies = 0;
  enum : uint8_t { kUsable, kChanged, kReleased } state = kUsable;
  size_t writer = 0;
};

std::map<const void*, MapUse>& map_uses() {
  return state_of<std::map<const void*, MapUse>, Scope::kCluster>({});
}

class Box {
 public:
  Box(const void* map, std::span<const int32_t> at)
      : map_(*static_cast<const Map*>(map)), use_(&map_uses()[map]) {
    require(reinterpret_cast<uintptr_t>(map) % 64 == 0 && map_.magic == Map::kMagic && map_.rank == at.size(),
            "a copy through something that is no tensor map of its rank");
    require(use_->state == MapUse::kUsable, "a copy through a tensor map that was not released and acquired");
    require(reinterpret_cast<uintptr_t>(map_.base) % kPiece == 0 && at[0] * map_.element_bytes % kPiece == 0,
            "a box that starts at no multiple of 16 bytes");
    for (size_t i = 0; i < at.size(); ++i) {
      require(map_.extents[i] > 0 &&
                  (i == 0 || (map_.strides[i - 1] % kPiece == 0 && map_.strides[i - 1] >> 40 == 0)),
              "a tensor map with an extent or a stride that the hardware does not take");
      lines_ *= i == 0 ? 1 : map_.box[i];
    }
    std::ranges::copy(at, at_.begin());
    ++use_->copies;
  }

  [[nodiscard]] uint32_t bytes() const { return lines_ * line_bytes(); }
  [[nodiscard]] bool is_float32() const { return map_.is_float32; }
  void finish() const { --use_->copies; }

  // Calls visit(shared, global, count) for each piece, of which `count` bytes lie inside the tensor.
  template <class Visitor>
  void for_each_piece(uint32_t start, const Visitor& visit) const {
    require(start % 128 == 0, "a box whose shared address is no multiple of 128");
    uint8_t* shared = shared_bytes(start, bytes());  // NOLINT(misc-const-correctness): a load writes it
    const auto inner_bytes = static_cast<int64_t>(map_.extents[0]) * map_.element_bytes;
    for (uint32_t line = 0; line < lines_; ++line) {
      auto address = reinterpret_cast<uintptr_t>(map_.base);  // it wraps round 2^64, as the hardware's does
      bool is_inside = true;
      for (uint32_t i = 1, rest = line; i < map_.rank; rest /= map_.box[i++]) {
        const auto index = static_cast<uint64_t>(int64_t{at_[i]} + rest % map_.box[i]);
        is_inside = is_inside && index < map_.extents[i];
        address += index * map_.strides[i - 1];
      }
      for (uint32_t byte = 0; byte < line_bytes(); byte += kPiece) {
        const int64_t in_line = int64_t{at_[0]} * map_.element_bytes + byte;
        const int64_t count =
            is_inside && in_line >= 0 ? std::clamp<int64_t>(inner_bytes - in_line, 0, kPiece) : 0;
        visit(shared + (swizzle(start + line * line_bytes() + byte, map_.swizzle_bytes) - start),
              reinterpret_cast<uint8_t*>(address + in_line), count);  // NOLINT(performance-no-int-to-ptr)
      }
    }
  }

 private:
  [[nodiscard]] uint32_t line_bytes() const { return map_.box[0] * map_.element_bytes; }

  Map map_;
  MapUse* use_;
  std::array<int32_t, 5> at_{};
  uint32_t lines_ = 1;
};

}  // namespace

Groups& bulk_copies() { return state_of<Groups, Scope::kThread>(); }

// The bytes may land at any time, so what they replace is poisoned at once.
void load_box(uint32_t to, const void* map, std::span<const int32_t> at, uint32_t barrier, uint32_t blocks) {
  require(blocks != 0 && blocks >> launch().cluster_size == 0, "a multicast to blocks outside the cluster");
  for (int rank = 0; rank < launch().cluster_size; ++rank) {
    if ((blocks >> rank & 1) == 0) continue;
    const Box box(map, at);
    std::memset(shared_bytes(in_block(to, rank), box.bytes()), kPoison, box.bytes());
    bulk_copies().add(Engine::kLoads, nullptr, [=] {
      box.for_each_piece(in_block(to, rank), [](uint8_t* shared, const uint8_t* global, int64_t count) {
        std::memset(shared, 0, kPiece);
        if (count > 0) std::memcpy(shared, global, count);
      });
      box.finish();
      count_bytes(in_block(barrier, rank), box.bytes());
    });
  }
}

void store_box(const void* map, std::span<const int32_t> at, uint32_t from, bool adds) {
  const Box box(map, at);
  require(!adds || box.is_float32(), "only FP32 boxes can be added here");
  bulk_copies().add(Engine::kStores, nullptr, [=] {
    box.for_each_piece(from, [&](const uint8_t* shared, uint8_t* global, int64_t count) {
      if (!adds && count > 0) std::memcpy(global, shared, count);
      for (int64_t i = 0; adds && i < count / 4; ++i)
        reinterpret_cast<float*>(global)[i] += reinterpret_cast<const float*>(shared)[i];
    });
    box.finish();
  });
}

Map& map_to_change(const void* map) {
  MapUse& use = map_uses()[map];
  require(use.copies == 0, "a tensor map is changed while a copy still uses it");
  use.state = MapUse::kChanged;
  use.writer = index_in(Scope::kThread, self());
  return *static_cast<Map*>(const_cast<void*>(map));
}

void release_maps() {
  for (auto& [map, use] : map_uses()) {
    if (use.state == MapUse::kChanged && use.writer == index_in(Scope::kThread, self()))
      use.state = MapUse::kReleased;
  }
}

void acquire_map(const void* map) {
  if (MapUse& use = map_uses()[map]; use.state == MapUse::kReleased) use.state = MapUse::kUsable;
}

}  // namespace emulator
