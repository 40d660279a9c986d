/* Sends 10 tokens through three experts' matrices, on a GPU if there is one and otherwise on the CPU. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "support.h"

enum { kTokens = 10, kExperts = 3, kDepth = 64, kWidth = 32 };

/* One block of memory, so that one copy moves it to the GPU and back. */
typedef struct {
  uint16_t tokens[kTokens][kDepth];
  uint16_t weights[kExperts][kWidth][kDepth];
  float out[kTokens][kWidth];
  int32_t offs[kExperts];
} Buffers;

static void multiply(Buffers* at) {
  const int32_t memory = memory_kind();
  const raggedmm_tensor tokens = {at->tokens, RAGGEDMM_BFLOAT16, memory,     0,
                                  2,          {kTokens, kDepth}, {kDepth, 1}};
  /* Stored [G, N, K], as checkpoints have them, and described as [G, K, N]. */
  const raggedmm_tensor weights = {at->weights,
                                   RAGGEDMM_BFLOAT16,
                                   memory,
                                   0,
                                   3,
                                   {kExperts, kDepth, kWidth},
                                   {(int64_t)kWidth * kDepth, 1, kDepth}};
  const raggedmm_tensor out = {at->out, RAGGEDMM_FLOAT32, memory, 0, 2, {kTokens, kWidth}, {kWidth, 1}};
  const raggedmm_tensor offs = {at->offs, RAGGEDMM_INT32, memory, 0, 1, {kExperts}, {1}};
  raggedmm_grouped_mm_args args = {
      .struct_size = sizeof args, .mat_a = &tokens, .mat_b = &weights, .out = &out, .offs = &offs};

  raggedmm_plan plan = {.struct_size = sizeof plan};
  check(raggedmm_grouped_mm_plan(&args, &plan));
  printf("running %s with %zu bytes of workspace\n", plan.variant, plan.workspace_bytes);
  args.workspace = new_memory(plan.workspace_bytes);
  args.workspace_bytes = plan.workspace_bytes;
  check(raggedmm_grouped_mm(&args));     /* on the default stream */
  check(raggedmm_check_device_errors()); /* waits for it */
  free_memory(args.workspace);
}

int main(void) {
  /* Expert 0 gets three tokens, expert 1 none and expert 2 six. The last token belongs to none. */
  static Buffers buffers = {.offs = {3, 3, 9}};
  const int expected[kTokens] = {64, 64, 64, 192, 192, 192, 192, 192, 192, 0};
  for (int k = 0; k < kDepth; ++k) {
    for (int token = 0; token < kTokens; ++token) buffers.tokens[token][k] = bfloat16_of(1);
    for (int expert = 0; expert < kExperts; ++expert) {
      for (int n = 0; n < kWidth; ++n) buffers.weights[expert][n][k] = bfloat16_of((float)expert + 1);
    }
  }
  memset(buffers.out, 0xFF, sizeof buffers.out);

  Buffers* placed = new_copy(&buffers, sizeof buffers);
  multiply(placed);
  copy(&buffers, placed, sizeof buffers);
  free_memory(placed);

  for (int token = 0; token < kTokens; ++token) {
    printf("%g%c", buffers.out[token][0], token + 1 < kTokens ? ' ' : '\n');
    for (int n = 0; n < kWidth; ++n) require(buffers.out[token][n] == (float)expected[token], "wrong result");
  }
  return EXIT_SUCCESS;
}
