#include "core/failure.hpp"

#include <cstdarg>
#include <cstdio>

namespace raggedmm {

// NOLINTNEXTLINE(modernize-avoid-variadic-functions): the compiler checks printf formats
void fail(raggedmm_status status, const char* format, ...) {
  Failure failure;
  failure.status = status;
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(failure.message.data(), failure.message.size(), format, arguments);
  va_end(arguments);
  throw failure;  // NOLINT(misc-throw-by-value-catch-by-reference)
}

}  // namespace raggedmm
