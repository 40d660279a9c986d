#include "machine/warp_mma.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "machine/groups.hpp"
#include "machine/operands.hpp"

namespace emulator {
namespace {

constexpr int kWarpRows = 16;
using LaneSums = std::array<float*, kLanes>;

struct Matrices {
  uint32_t* registers;
  uint32_t row;
};

// Calls move(half of a register, its place in shared memory) for four matrices of 8 by 8.
template <class Move>
void for_each_half(std::span<Matrices* const, kLanes> lanes, bool transposes, const Move& move) {
  for (int source = 0; source < kLanes; ++source) {
    require(lanes[source]->row % 16 == 0, "a row of a matrix that is not aligned to 16 bytes");
    // NOLINTNEXTLINE(misc-const-correctness): a store writes it
    auto* halves = reinterpret_cast<uint16_t*>(shared_bytes(lanes[source]->row, 16));
    for (int place = 0; place < 8; ++place) {
      const int row = transposes ? place : source % 8;
      const int column = transposes ? source % 8 : place;
      move(reinterpret_cast<uint16_t*>(&lanes[4 * row + column / 2]->registers[source / 8])[column % 2],
           halves[place]);
    }
  }
}

// A register has neighbouring k. For A, the next has the row 8 below; after those comes the second half of k.
template <class RegistersOf>
Panel panel_from_registers(Number number, int extent, const RegistersOf& registers_of) {
  Panel panel(extent, depth_of(number));
  const int half = panel.depth / 2;
  const int in_word = half / 4;
  const std::span values = values_of(number);
  for (int index = 0; index < extent; ++index) {
    for (int k = 0; k < panel.depth; ++k) {
      const uint32_t word =
          registers_of(index % 8 * 4 + k % half / in_word)[k / half * (extent / 8) + index / 8];
      panel.at(index, k) = values[bits_at(word, k % in_word * 32 / in_word, 32 / in_word)];
    }
  }
  return panel;
}

void add_to_registers(const Panel& a, const Panel& b, const LaneSums& lanes, bool adds) {
  std::array<float, 256> sums{};
  for (int row = 0; row < kWarpRows; ++row) {
    const auto sum_at = [&](int column) -> float& {
      return lanes[row % 8 * 4 + column % 8 / 2][column / 8 * 4 + row / 8 * 2 + column % 2];
    };
    for (int column = 0; column < b.extent; ++column) sums[column] = adds ? sum_at(column) : 0;
    add_product(a, row, b, sums.data());
    for (int column = 0; column < b.extent; ++column) sum_at(column) = sums[column];
  }
}

Groups& wgmmas() { return state_of<Groups, Scope::kWarp>(); }

}  // namespace

void load_matrices(uint32_t* registers, uint32_t row,
                   bool transposes) {  // NOLINT(readability-non-const-parameter)
  Matrices own{registers, row};
  together("ldmatrix", own, [&](auto lanes) {
    for_each_half(lanes, transposes, [](uint16_t& held, uint16_t stored) { held = stored; });
  });
}

void store_matrices(const uint32_t* registers, uint32_t row, bool transposes) {
  Matrices own{const_cast<uint32_t*>(registers), row};
  together("stmatrix", own, [&](auto lanes) {
    for_each_half(lanes, transposes, [](uint16_t held, uint16_t& stored) { stored = held; });
  });
}

void mma(Number number, float* d, const uint32_t* a,
         const uint32_t* b) {  // NOLINT(readability-non-const-parameter)
  struct {
    float* d;
    const uint32_t *a, *b;
  } own{d, a, b};
  together("mma.sync", own, [&](auto lanes) {
    LaneSums sums{};
    std::ranges::transform(lanes, sums.begin(), [](const auto* lane) { return lane->d; });
    add_to_registers(panel_from_registers(number, kWarpRows, [&](int lane) { return lanes[lane]->a; }),
                     panel_from_registers(number, 8, [&](int lane) { return lanes[lane]->b; }), sums, true);
  });
}

// Registers of A are read at once, as C++ may reuse their storage where ptxas would not.
void start_wgmma(Wgmma own) {
  together("wgmma", own, [&](auto lanes) {
    LaneSums sums{};
    for (int lane = 0; lane < kLanes; ++lane) {
      require(lanes[lane]->a == own.a && lanes[lane]->b == own.b,
              "the lanes of a wgmma differ in its descriptors");
      sums[lane] = lanes[lane]->d.data();
    }
    std::optional<Panel> held;
    if (own.a_registers != nullptr)
      held = panel_from_registers(own.number, kWarpRows, [&](int lane) { return lanes[lane]->a_registers; });
    wgmmas().add(Engine::kTensorCores, &wgmmas(), [=, place = self()] {
      Panel a = held.value_or(Panel(kWarpRows, depth_of(own.number)));
      Panel b(2 * static_cast<int>(own.d.size()), a.depth);
      if (!held) {
        SharedMatrix::of_wgmma(own.a).read(place.rank, own.number, own.is_a_mn_major,
                                           place.warp() % 4 * kWarpRows, kWarpRows, a);
      }
      SharedMatrix::of_wgmma(own.b).read(place.rank, own.number, own.is_b_mn_major, 0, b.extent, b);
      add_to_registers(a, b, sums, own.adds);
    });
  });
}

void commit_wgmmas() {
  meet("wgmma.commit_group", nullptr, [](void* const* /*all*/) { wgmmas().commit(); });
}

// The warp leaves as one, so no lane can commit more while another still counts.
void wait_for_wgmmas_but(size_t latest) {
  wgmmas().wait_for_all_but(latest, "its wgmma");
  converge("wgmma.wait_group");
}

}  // namespace emulator
