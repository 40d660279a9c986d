/* A program written against the header beside it, which is a release's and never changes. It passes every
 * struct of that header, and exits with 0 if all results are right. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "raggedmm/raggedmm.h"

#ifdef RAGGEDMM_BROADCAST
#error "this is today's header, expected the released one"
#endif

#define REQUIRE(condition) require(condition, #condition)
#define CHECK(call) require((call) == RAGGEDMM_OK, raggedmm_last_error())

static void require(int condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "%s\n", message);
  exit(EXIT_FAILURE);
}

static raggedmm_tensor vector(void* data, int32_t dtype, int64_t length) {
  return (raggedmm_tensor){data, dtype, RAGGEDMM_CPU, 0, 1, {length}, {1}};
}

static raggedmm_tensor matrix(void* data, int32_t dtype, int64_t rows, int64_t columns) {
  return (raggedmm_tensor){data, dtype, RAGGEDMM_CPU, 0, 2, {rows, columns}, {columns, 1}};
}

static raggedmm_tensor column(float* data, int64_t rows) { return matrix(data, RAGGEDMM_FLOAT32, rows, 1); }

/* Two experts, each a matrix of one element. */
static raggedmm_tensor stack(float* data) {
  return (raggedmm_tensor){data, RAGGEDMM_FLOAT32, RAGGEDMM_CPU, 0, 3, {2, 1, 1}, {1, 1, 1}};
}

static float x[3] = {1, 2, 3};
static float up[2] = {2, 1};
static float down[2] = {1, 10};
static int32_t ids[3] = {1, 0, 0};
static char workspace[4096];

static void products(void) {
  float out[3];
  int32_t counts[2] = {2, 1};
  const raggedmm_tensor a = column(x, 3), b = stack(down), first_b = column(up, 1), result = column(out, 3);
  const raggedmm_tensor sizes = vector(counts, RAGGEDMM_INT32, 2);
  const raggedmm_tuning tuning = {.struct_size = sizeof tuning, .max_sms = 1};
  const raggedmm_grouped_mm_args args = {sizeof args, &a, &b, &result, .counts = &sizes, .tuning = &tuning};
  struct {
    raggedmm_plan plan;
    uint64_t next;
  } guarded = {{.struct_size = sizeof guarded.plan}, 7};
  CHECK(raggedmm_grouped_mm_plan(&args, &guarded.plan));
  REQUIRE(guarded.plan.struct_size == sizeof guarded.plan && guarded.plan.variant != NULL &&
          guarded.next == 7);
  CHECK(raggedmm_grouped_mm(&args));
  REQUIRE(out[0] == 1 && out[1] == 2 && out[2] == 30);

  const raggedmm_grouped_mm_list_args list = {sizeof list, 1, &a, &first_b, &result};
  CHECK(raggedmm_grouped_mm_list(&list));
  REQUIRE(out[0] == 2 && out[1] == 4 && out[2] == 6);
}

/* Expert e gives down[e] * (up[e] * x)^2. */
static void layer(void) {
  float out[3], pre[3], grad_down[2];
  const raggedmm_tensor tokens = column(x, 3), result = column(out, 3), kept = column(pre, 3);
  const raggedmm_tensor first = stack(up), second = stack(down), grad_second = stack(grad_down);
  const raggedmm_tensor topk_ids = matrix(ids, RAGGEDMM_INT32, 3, 1);
  const raggedmm_experts experts = {sizeof experts, &first, .down = &second};
  const raggedmm_layer_args args = {sizeof args,
                                    &tokens,
                                    &result,
                                    &topk_ids,
                                    .experts = &experts,
                                    .preactivations = &kept,
                                    .activation = RAGGEDMM_RELU2,
                                    .workspace = workspace,
                                    .workspace_bytes = sizeof workspace};
  CHECK(raggedmm_moe_experts(&args));
  REQUIRE(out[0] == 10 && out[1] == 16 && out[2] == 36);

  const raggedmm_experts wanted = {sizeof wanted, .down = &grad_second};
  const raggedmm_layer_gradients gradients = {sizeof gradients, &tokens, .experts = &wanted};
  CHECK(raggedmm_layer_backward(&args, &gradients));
  REQUIRE(grad_down[0] == 2 * 16 + 3 * 36 && grad_down[1] == 1);
}

static void routing(void) {
  float sorted[3];
  int32_t places[3], ends[2];
  const raggedmm_tensor tokens = column(x, 3), rows = column(sorted, 3),
                        offs = vector(ends, RAGGEDMM_INT32, 2);
  const raggedmm_tensor row_of_pair = matrix(places, RAGGEDMM_INT32, 3, 1);
  const raggedmm_tensor topk_ids = matrix(ids, RAGGEDMM_INT32, 3, 1);
  const raggedmm_routing_args args = {sizeof args, &tokens, &rows, &row_of_pair, NULL, &topk_ids, &offs};
  CHECK(raggedmm_dispatch(&args));
  REQUIRE(sorted[0] == 2 && sorted[1] == 3 && sorted[2] == 1 && ends[0] == 2 && ends[1] == 3);
}

static void quantizing(void) {
  float values[32] = {12, -1};
  uint8_t codes[16], exponent = 0;
  const raggedmm_tensor source = matrix(values, RAGGEDMM_FLOAT32, 1, 32);
  const raggedmm_tensor data = matrix(codes, RAGGEDMM_UINT8, 1, 16),
                        scale = matrix(&exponent, RAGGEDMM_UINT8, 1, 1);
  const raggedmm_scales scales = {sizeof scales, RAGGEDMM_MXFP4, 0, &scale};
  const raggedmm_quantize_args args = {sizeof args, &source, &data, &scales};
  CHECK(raggedmm_quantize(&args));
  REQUIRE(exponent == 128 && codes[0] == 0x97 && codes[1] == 0);

  size_t bytes = 0;
  const raggedmm_transform_args transform = {sizeof transform, RAGGEDMM_MXFP8_ROWWISE, 1, &scale};
  CHECK(raggedmm_transformed_bytes(&transform, &bytes));
  REQUIRE(bytes == 512);
}

int main(void) {
  products();
  layer();
  routing();
  quantizing();
  return EXIT_SUCCESS;
}
