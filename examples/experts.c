/* Sends 10 tokens through three experts, on a Hopper GPU if there is one and otherwise on the CPU. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "raggedmm/raggedmm.h"

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

enum { kTokens = 10, kExperts = 3, kDepth = 64, kWidth = 32 };

/* One block of memory, so that one copy moves it to the GPU and back. */
typedef struct {
  uint16_t tokens[kTokens][kDepth];
  uint16_t weights[kExperts][kWidth][kDepth];
  float out[kTokens][kWidth];
  int32_t offs[kExperts];
} Buffers;

static void require(int condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "%s\n", message);
  exit(EXIT_FAILURE);
}

static void check(raggedmm_status status) { require(status == RAGGEDMM_OK, raggedmm_last_error()); }

static uint16_t bfloat16_of(int small_integer) {
  const float value = (float)small_integer;
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return (uint16_t)(bits >> 16);
}

static void multiply(Buffers* at, int32_t memory) {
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
#ifdef WITH_CUDA
  args.workspace_bytes = plan.workspace_bytes;
  if (plan.workspace_bytes > 0)
    require(cudaMalloc(&args.workspace, plan.workspace_bytes) == cudaSuccess, "no memory");
#endif
  check(raggedmm_grouped_mm(&args));     /* on the default stream */
  check(raggedmm_check_device_errors()); /* waits for it */
#ifdef WITH_CUDA
  if (args.workspace != NULL) cudaFree(args.workspace);
#endif
}

/* Returns 0 if there is no GPU to do it on. */
static int multiply_on_gpu(Buffers* host) {
#ifdef WITH_CUDA
  int major = 0;
  void* device = NULL;
  if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) != cudaSuccess || major != 9)
    return 0;
  require(cudaMalloc(&device, sizeof *host) == cudaSuccess, "no memory");
  require(cudaMemcpy(device, host, sizeof *host, cudaMemcpyHostToDevice) == cudaSuccess, "the copy failed");
  multiply(device, RAGGEDMM_CUDA);
  require(cudaMemcpy(host, device, sizeof *host, cudaMemcpyDeviceToHost) == cudaSuccess, "the copy failed");
  cudaFree(device);
  return 1;
#else
  (void)host;
  return 0;
#endif
}

int main(void) {
  /* Expert 0 gets three tokens, expert 1 none and expert 2 six. The last token belongs to none. */
  static Buffers buffers = {.offs = {3, 3, 9}};
  const int expected[kTokens] = {64, 64, 64, 192, 192, 192, 192, 192, 192, 0};
  for (int k = 0; k < kDepth; ++k) {
    for (int token = 0; token < kTokens; ++token) buffers.tokens[token][k] = bfloat16_of(1);
    for (int expert = 0; expert < kExperts; ++expert) {
      for (int n = 0; n < kWidth; ++n) buffers.weights[expert][n][k] = bfloat16_of(expert + 1);
    }
  }
  memset(buffers.out, 0xFF, sizeof buffers.out);

  if (!multiply_on_gpu(&buffers)) multiply(&buffers, RAGGEDMM_CPU);

  for (int token = 0; token < kTokens; ++token) {
    printf("%g%c", buffers.out[token][0], token + 1 < kTokens ? ' ' : '\n');
    for (int n = 0; n < kWidth; ++n) require(buffers.out[token][n] == (float)expected[token], "wrong result");
  }
  return EXIT_SUCCESS;
}
