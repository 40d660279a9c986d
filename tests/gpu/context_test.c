/* What the library sets up belongs to a context, and must be set up again after a reset. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "support.h"

enum { kRows = 256, kSide = 128 };

typedef struct {
  uint16_t a[kRows * kSide], b[kSide * kSide], out[kRows * kSide];
  int32_t offs[1];
} Buffers;

/* Returns what the kernel, which needs more than 48 KiB of shared memory, made of `end`. */
static raggedmm_status multiply(int32_t end) {
  static Buffers host;
  for (int i = 0; i < kRows * kSide; ++i) host.a[i] = host.b[i % (kSide * kSide)] = bfloat16_of(1);
  memset(host.out, 0, sizeof host.out);
  host.offs[0] = end;
  Buffers* at = new_copy(&host, sizeof host);
  const raggedmm_tensor a = {at->a, RAGGEDMM_BFLOAT16, RAGGEDMM_CUDA, 0, 2, {kRows, kSide}, {kSide, 1}};
  const raggedmm_tensor b = {
      at->b, RAGGEDMM_BFLOAT16, RAGGEDMM_CUDA, 0, 3, {1, kSide, kSide}, {(int64_t)kSide * kSide, 1, kSide}};
  const raggedmm_tensor offs = {at->offs, RAGGEDMM_INT32, RAGGEDMM_CUDA, 0, 1, {1}, {1}};
  raggedmm_tensor out = a;
  out.data = at->out;
  const raggedmm_tuning tuning = {.struct_size = sizeof tuning, .schedule = RAGGEDMM_SCHEDULE_STATIC};
  const raggedmm_grouped_mm_args args = {sizeof args, &a, &b, &out, &offs, .tuning = &tuning};
  check(raggedmm_grouped_mm(&args));
  copy(&host, at, sizeof host);
  free_memory(at);
  for (int i = 0; i < kRows * kSide; ++i) require(float_of(host.out[i]) == kSide, "wrong result");
  return raggedmm_check_device_errors();
}

int main(void) {
  require(memory_kind() == RAGGEDMM_CUDA, "this test needs a GPU");
  for (int turn = 0; turn < 3; ++turn) {
    check(multiply(kRows));
    require(multiply(kRows + 1) == RAGGEDMM_BAD_DEVICE_DATA, "bad offsets were not reported");
    require(cudaDeviceReset() == cudaSuccess, "cudaDeviceReset failed");
    if (turn == 1) check(raggedmm_check_device_errors()); /* as the first to use the new context */
  }
  return EXIT_SUCCESS;
}
