/* What the C examples share: checks, BF16, and memory on the GPU if there is one, or else on the CPU. */
#ifndef RAGGEDMM_EXAMPLES_SUPPORT_H_
#define RAGGEDMM_EXAMPLES_SUPPORT_H_

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "raggedmm/raggedmm.h"

static inline void require(int condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "%s\n", message);
  exit(EXIT_FAILURE);
}

static inline void check(raggedmm_status status) { require(status == RAGGEDMM_OK, raggedmm_last_error()); }

/* For a value that BF16 holds exactly. */
static inline uint16_t bfloat16_of(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return (uint16_t)(bits >> 16);
}

static inline float float_of(uint16_t bfloat16) {
  const uint32_t bits = (uint32_t)bfloat16 << 16;
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>

static inline int32_t memory_kind(void) {
  const char* backend = NULL;
  return raggedmm_backend(0, &backend) == RAGGEDMM_OK ? RAGGEDMM_CUDA : RAGGEDMM_CPU;
}
#define ON_GPU(call) (memory_kind() == RAGGEDMM_CUDA && (require((call) == cudaSuccess, #call " failed"), 1))
#else
static inline int32_t memory_kind(void) { return RAGGEDMM_CPU; }
#define ON_GPU(call) 0
#endif

static inline void* new_memory(size_t bytes) {
  void* memory = NULL;
  if (bytes > 0 && !ON_GPU(cudaMalloc(&memory, bytes))) memory = malloc(bytes);
  return memory;
}

/* On a GPU, these two wait for the default stream. */
static inline void free_memory(void* memory) {
  if (!ON_GPU(cudaFree(memory))) free(memory);
}

static inline void copy(void* to, const void* from, size_t bytes) {
  if (!ON_GPU(cudaMemcpy(to, from, bytes, cudaMemcpyDefault))) memcpy(to, from, bytes);
}

static inline void* new_copy(const void* values, size_t bytes) {
  void* memory = new_memory(bytes);
  require(memory != NULL, "no memory");
  copy(memory, values, bytes);
  return memory;
}

#endif /* RAGGEDMM_EXAMPLES_SUPPORT_H_ */
