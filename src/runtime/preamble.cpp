#include "runtime/preamble.hpp"

#include <cstdint>
#include <cstring>
#include <vector>

namespace raggedmm::runtime {
namespace {

constexpr size_t kCounterBytes = alignof(ListedMatrix);

// Calls visit(pointer) for each table that the problem has, in order of falling alignment.
template <class Visitor>
void for_each_table(auto& problem, auto& scales, const Visitor& visit) {
  for (auto* matrix : {&problem.left, &problem.right, &problem.up, &problem.out, &scales.right.blocks,
                       &scales.right.global, &scales.up.blocks}) {
    if (matrix->list != nullptr) visit(matrix->list);
  }
  if (problem.shapes != nullptr) visit(problem.shapes);
}

}  // namespace

size_t preamble_bytes(const Request& request) {
  size_t bytes_per_group = request.sizes_by_value ? sizeof(int32_t) : 0;
  for_each_table(request.problem, request.scales,
                 [&](const auto* table) { bytes_per_group += sizeof *table; });
  return kCounterBytes + bytes_per_group * request.problem.shape.groups;
}

std::span<const std::byte> pack_preamble(const Request& request, std::byte* destination, Problem& problem,
                                         OperandScales& scales) {
  thread_local std::vector<std::byte> bytes;
  bytes.assign(preamble_bytes(request), std::byte{0});
  const size_t groups = problem.shape.groups;
  size_t used = kCounterBytes;
  for_each_table(problem, scales, [&]<class Entry>(const Entry*& table) {
    std::memcpy(&bytes[used], table, groups * sizeof(Entry));
    table = reinterpret_cast<const Entry*>(destination + used);
    used += groups * sizeof(Entry);
  });
  if (request.sizes_by_value) {
    problem.sizes = {destination + used, 1, false, problem.sizes.cumulative};
    for (size_t group = 0; group < groups; ++group) {
      const auto value = static_cast<int32_t>(request.problem.sizes[static_cast<int64_t>(group)]);
      std::memcpy(&bytes[used + group * sizeof value], &value, sizeof value);
    }
  }
  return bytes;
}

}  // namespace raggedmm::runtime
