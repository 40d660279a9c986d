#include "validate/workspace.hpp"

#include "core/failure.hpp"

namespace raggedmm {

void Workspace::require(size_t bytes, size_t alignment) const {
  if (bytes == 0) return;
  RAGGEDMM_REQUIRE(bytes_ >= bytes, "workspace_bytes is %zu, expected at least %zu", bytes_, bytes);
  RAGGEDMM_REQUIRE(data_ != nullptr, "workspace is NULL, expected %zu bytes", bytes);
  RAGGEDMM_REQUIRE(begin() % alignment == 0, "workspace is %p, expected an address that is a multiple of %zu",
                   data_, alignment);
  if (nearest_ && nearest_->begin() < begin() + bytes) {
    fail(RAGGEDMM_INVALID_ARGUMENT,
         "%s at %p overlaps the %zu bytes of workspace at %p, expected separate memory",
         nearest_->name().data(), nearest_->data(), bytes, data_);
  }
}

}  // namespace raggedmm
