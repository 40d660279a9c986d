#include "core/tensor_fields.hpp"

#include <algorithm>
#include <span>

namespace raggedmm {
namespace {

thread_local bool is_planning = false;

}  // namespace

Planning::Planning() { is_planning = true; }

Planning::~Planning() { is_planning = false; }

void* stand_in_address(const raggedmm_tensor& tensor) {
  const bool is_empty = std::ranges::count(std::span(tensor.shape).first(tensor.rank), 0) > 0;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return is_planning && !is_empty ? reinterpret_cast<void*>(RAGGEDMM_WORKSPACE_ALIGNMENT) : nullptr;
}

}  // namespace raggedmm
