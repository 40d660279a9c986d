#include "machine/tcgen05.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "machine/barriers.hpp"
#include "machine/cluster.hpp"
#include "machine/operands.hpp"

namespace emulator {
namespace {

constexpr int kMemoryLanes = 128;
const float kPoisonCell = std::bit_cast<float>(~0U);

// One allocation at most, so it starts at column zero. An address has the lane above bit 16.
struct TensorMemory {
  int group = 0;
  uint32_t columns = 0;
  std::vector<float> cells;

  std::span<float> at(uint32_t address, uint32_t lane, uint32_t count) {
    lane += address >> 16;
    const uint32_t column = bits_at(address, 0, 16);
    require(lane < kMemoryLanes && column + count <= columns,
            "an access outside the tensor memory that is allocated");
    return {&cells[lane * columns + column], count};
  }

  void poison(uint32_t address, uint32_t count) {
    for (int lane = 0; lane < kMemoryLanes; ++lane) std::ranges::fill(at(address, lane, count), kPoisonCell);
  }
};

TensorMemory& memory_of(int rank) { return state_of<TensorMemory, Scope::kBlock>({.rank = rank}); }

struct Issuer {
  std::vector<std::pair<std::span<float>, uint32_t>> loads;
};

Issuer& own_issuer() { return state_of<Issuer, Scope::kThread>(); }

// A thread's copies, MMAs and commits finish in order.
void issue(std::function<void()> finish) { defer(Engine::kTensorCores, &own_issuer(), std::move(finish)); }

// The first of the blocks that an instruction works on.
int leader_of(int group) {
  require(self().rank % group == 0, "work for a pair that its odd block issues is not modelled");
  for (int peer = 0; peer < group; ++peer)
    require(memory_of(self().rank + peer).group == group, "a cta_group that is not that of the allocation");
  return self().rank;
}

// The instruction descriptor, by the manual's three tables.
struct Instruction {
  Number a_type, b_type, scale_type = Number::kE8M0;
  bool is_a_mn_major, is_b_mn_major;
  int m, n;
  uint32_t a_scale_id = 0, b_scale_id = 0;

  explicit Instruction(const TensorMma& mma)
      : a_type(type_of(mma.kind, bits_at(mma.instruction, 7, 3))),
        b_type(type_of(mma.kind, bits_at(mma.instruction, 10, 3))),
        is_a_mn_major(bits_at(mma.instruction, 15, 1) != 0),
        is_b_mn_major(bits_at(mma.instruction, 16, 1) != 0),
        m(static_cast<int>(bits_at(mma.instruction, 24, 5) << 4)),
        n(static_cast<int>(bits_at(mma.instruction, 17, 6) << 3)) {
    const auto field = [&](int first, int count) { return bits_at(mma.instruction, first, count); };
    require(field(0, 4) == 0 && field(6, 1) == 0 && field(13, 2) == 0 && field(31, 1) == 0,
            "an instruction descriptor with reserved bits, sparsity or negation");
    require(m == kMemoryLanes * mma.group && n >= 8 * mma.group && n <= 256 && n % (8 * mma.group) == 0,
            "an MMA whose M or N is invalid, or not modelled");
    // The manual's MN-major layouts are whole lines of the swizzle, here of 64 values.
    require(!is_b_mn_major || n / mma.group % 64 == 0, "an MN-major B of which a block has part of a line");
    if (mma.kind == TensorMma::kF16) {
      require(field(4, 2) == 1 && field(23, 1) == 0 && field(29, 2) == 0 && a_type == b_type,
              "a 16-bit MMA with reserved bits, with two types, or whose sums are not FP32");
      return;
    }
    require(!is_a_mn_major && !is_b_mn_major, "a block-scaled MMA that is MN-major is not modelled");
    require((field(23, 1) == 0) == (mma.scale_block == 16),
            "a type of scales that does not suit their block");
    if (field(23, 1) == 0) scale_type = Number::kE4M3;
    a_scale_id = field(29, 2);
    b_scale_id = field(4, 2);
    require((a_scale_id | b_scale_id) % (depth_of(a_type) / mma.scale_block) == 0,
            "a scale id that is no multiple of the scales in an MMA's row");
  }

  static Number type_of(TensorMma::Kind kind, uint32_t code) {
    if (kind == TensorMma::kF16 && code < 2) return code == 0 ? Number::kFp16 : Number::kBf16;
    if (kind == TensorMma::kMxF8F6F4 && code == 0) return Number::kE4M3;
    require(kind >= TensorMma::kMxF4 && code == 1, "an operand's type that is invalid, or not modelled");
    return Number::kE2M1;
  }
};

// The scales of row r are in lane r % 32 of each quarter, and in column r / 32, from byte `id` on.
void apply_scales(Panel& panel, TensorMemory& memory, uint32_t address, uint32_t id, Number type, int block) {
  require(address % 4 == 0, "scales at a column that is no multiple of 4");
  const std::span values = values_of(type);
  for (int row = 0; row < panel.extent; ++row) {
    const auto cell = std::bit_cast<uint32_t>(memory.at(address + row / 32, row % kMemoryLanes, 1)[0]);
    for (int k = 0; k < panel.depth; ++k) {
      const uint32_t code = bits_at(cell, 8 * static_cast<int>(id + k / block), 8);
      panel.at(row, k) *= std::fabs(values[code]);
    }
  }
}

// Each block has its own rows of A and of the result, an equal share of B, and all of B's scales.
void multiply(const TensorMma& mma, const Instruction& instruction, int leader) {
  Panel whole_b(instruction.n, depth_of(instruction.b_type));
  const int share = instruction.n / mma.group;
  for (int peer = 0; peer < mma.group; ++peer) {
    SharedMatrix::of_tcgen05(mma.b).read(leader + peer, instruction.b_type, instruction.is_b_mn_major, 0,
                                         share, whole_b, peer * share);
  }
  for (int rank = leader; rank < leader + mma.group; ++rank) {
    TensorMemory& memory = memory_of(rank);
    Panel a(kMemoryLanes, whole_b.depth);
    Panel b = whole_b;
    SharedMatrix::of_tcgen05(mma.a).read(rank, instruction.a_type, instruction.is_a_mn_major, 0, a.extent, a);
    if (mma.kind != TensorMma::kF16) {
      apply_scales(a, memory, mma.a_scales, instruction.a_scale_id, instruction.scale_type, mma.scale_block);
      apply_scales(b, memory, mma.b_scales, instruction.b_scale_id, instruction.scale_type, mma.scale_block);
    }
    for (int row = 0; row < a.extent; ++row) {
      const std::span sums = memory.at(mma.d, row, b.extent);
      if (!mma.adds) std::ranges::fill(sums, 0);
      add_product(a, row, b, sums.data());
    }
  }
}

}  // namespace

void allocate_tensor_memory(int group, uint32_t slot, uint32_t columns) {
  meet("tcgen05.alloc", nullptr, [=](void* const* /*all*/) {
    TensorMemory& memory = memory_of(self().rank);
    require(std::has_single_bit(columns) && columns >= 32 && columns <= 512,
            "an allocation of a size that is invalid");
    require(memory.columns == 0, "a second allocation of tensor memory is not modelled");
    memory = {group, columns, std::vector(size_t{kMemoryLanes} * columns, kPoisonCell)};
    std::memset(shared_bytes(slot, sizeof(uint32_t)), 0, sizeof(uint32_t));
    at_block_exit([&] { require(memory.columns == 0, "a block exits without freeing its tensor memory"); });
  });
}

void free_tensor_memory(uint32_t address, uint32_t columns) {
  meet("tcgen05.dealloc", nullptr, [=](void* const* /*all*/) {
    TensorMemory& memory = memory_of(self().rank);
    require(address == 0 && columns == memory.columns, "freeing tensor memory that was not allocated");
    memory.columns = 0;
  });
}

void start_tensor_load(std::span<float> registers, uint32_t address) {
  together("tcgen05.ld", address, [&](auto lanes) {
    require(std::ranges::all_of(lanes, [&](const uint32_t* each) { return *each == address; }),
            "the lanes of a tcgen05.ld differ in its address");
    require((address >> 16) % 16 == 0 && static_cast<int>(address >> 16) / kLanes == self().warp() % 4,
            "a warp loads from outside its own quarter of tensor memory");
  });
  std::ranges::fill(registers, kPoisonCell);
  own_issuer().loads.emplace_back(registers, address);
}

void wait_for_tensor_loads() {
  const int lane = self().lane();
  for (const auto& [registers, address] : std::exchange(own_issuer().loads, {})) {
    for (uint32_t i = 0; i < registers.size(); ++i)
      registers[i] = memory_of(self().rank)
                         .at(address + i / 4 * 8 + lane % 4 * 2 + i % 2, lane / 4 + i / 2 % 2 * 8, 1)[0];
  }
  converge("tcgen05.wait::ld");
}

// The manual does not order a copy after an earlier MMA, so what it replaces is poisoned at once.
void start_tensor_copy(int group, uint32_t to, uint64_t descriptor) {
  constexpr uint32_t kColumns = 4;
  const SharedMatrix source = SharedMatrix::of_tcgen05(descriptor);
  const int leader = leader_of(group);
  for (int rank = leader; rank < leader + group; ++rank) {
    memory_of(rank).poison(to, kColumns);
    issue([=] {
      for (int lane = 0; lane < kMemoryLanes; ++lane) {
        const std::span cells = memory_of(rank).at(to, lane, kColumns);
        std::memcpy(cells.data(),
                    shared_bytes(in_block(source.address_of(lane % 32, 0), rank), cells.size_bytes()),
                    cells.size_bytes());
      }
    });
  }
}

void start_tensor_mma(const TensorMma& mma) {
  const Instruction instruction(mma);
  const int leader = leader_of(mma.group);
  for (int peer = 0; peer < mma.group && !mma.adds; ++peer)
    memory_of(leader + peer).poison(mma.d, instruction.n);
  issue([=] { multiply(mma, instruction, leader); });
}

void commit_tensor_work(uint32_t barrier, uint32_t blocks) {
  require(blocks != 0 && blocks >> launch().cluster_size == 0, "a commit to blocks outside the cluster");
  for (int rank = 0; rank < launch().cluster_size; ++rank) {
    if ((blocks >> rank & 1) != 0) issue([=] { arrive(in_block(barrier, rank)); });
  }
}

}  // namespace emulator
