// How the library fails inside. The entry points turn a Failure into a status and a message.
#pragma once

#include <array>
#include <exception>

#include "raggedmm/raggedmm.h"

namespace raggedmm {

using Message = std::array<char, 512>;

struct Failure : std::exception {
  raggedmm_status status = RAGGEDMM_RUNTIME_ERROR;
  Message message{};

  [[nodiscard]] const char* what() const noexcept override { return message.data(); }
};

[[noreturn, gnu::cold, gnu::format(printf, 2, 3)]] void fail(raggedmm_status status, const char* format, ...);

}  // namespace raggedmm

// A macro, so that the message's arguments are evaluated only on failure.
#define RAGGEDMM_REQUIRE(condition, ...) \
  ((condition) ? void() : ::raggedmm::fail(RAGGEDMM_INVALID_ARGUMENT, __VA_ARGS__))
