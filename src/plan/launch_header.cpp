#include "plan/launch_header.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace raggedmm::plan {
namespace {

constexpr size_t kCounterBytes = alignof(ListedMatrix);

// Calls visit(pointer) for each table that the problem has, in order of falling alignment.
template <class Visitor>
void for_each_table(auto& problem, auto& scales, const Visitor& visit) {
  for (auto* matrix :
       {&problem.left, &problem.right, &problem.up, &problem.out, &scales.right.blocks, &scales.right.global,
        &scales.right.zero_points, &scales.up.blocks, &scales.up.global, &scales.up.zero_points}) {
    if (matrix->list != nullptr) visit(matrix->list);
  }
  if (problem.shapes != nullptr) visit(problem.shapes);
}

}  // namespace

size_t launch_header_bytes(const Request& request) {
  size_t bytes_per_group = request.sizes_by_value ? sizeof(int32_t) : 0;
  for_each_table(request.problem, request.scales,
                 [&](const auto* table) { bytes_per_group += sizeof *table; });
  return kCounterBytes + bytes_per_group * request.problem.shape.groups;
}

void pack_launch_header(std::span<std::byte> bytes, std::byte* destination, Request& request) {
  std::ranges::fill(bytes.first(kCounterBytes), std::byte{0});
  request.tile_counter = reinterpret_cast<int32_t*>(destination);
  Problem& problem = request.problem;
  const size_t groups = problem.shape.groups;
  size_t used = kCounterBytes;
  for_each_table(problem, request.scales, [&]<class Entry>(const Entry*& table) {
    std::memcpy(bytes.data() + used, table, groups * sizeof(Entry));
    table = reinterpret_cast<const Entry*>(destination + used);
    used += groups * sizeof(Entry);
  });
  if (!request.sizes_by_value) return;
  for (size_t group = 0; group < groups; ++group) {
    const auto value = static_cast<int32_t>(problem.sizes[static_cast<int64_t>(group)]);
    std::memcpy(&bytes[used + group * sizeof value], &value, sizeof value);
  }
  problem.sizes = {destination + used, 1, false, problem.sizes.cumulative};
}

}  // namespace raggedmm::plan
