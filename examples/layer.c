/* Runs a whole experts layer with MXFP4 weights, on a GPU if there is one and otherwise on the CPU.
 *
 * As an engine would, it sizes its workspace before any tensor has memory. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>

#include "support.h"

enum { kTokens = 5, kTopK = 2, kExperts = 4, kHidden = 64, kFeatures = 32, kScaleBlock = 32 };

/* Dense and row-major. A size of zero ends the shape. */
static raggedmm_tensor describe(int32_t dtype, int64_t first, int64_t second, int64_t third) {
  raggedmm_tensor tensor = {NULL, dtype, memory_kind(), 0, third > 0 ? 3 : 2, {first, second, third}, {0}};
  int64_t stride = 1;
  for (int i = tensor.rank - 1; i >= 0; --i) {
    tensor.strides[i] = stride;
    stride *= tensor.shape[i];
  }
  return tensor;
}

typedef struct {
  raggedmm_tensor codes, scale;
  raggedmm_scales scales;
} Weights;

static void describe_weights(Weights* weights, int64_t rows, int64_t columns) {
  weights->codes = describe(RAGGEDMM_UINT8, kExperts, rows, columns / 2);
  weights->scale = describe(RAGGEDMM_FLOAT8_E8M0, kExperts, rows, columns / kScaleBlock);
  weights->scales = (raggedmm_scales){
      .struct_size = sizeof weights->scales, .format = RAGGEDMM_MXFP4, .scale = &weights->scale};
}

/* A checkpoint would hold the codes and the scales. Here they are made from `values`. */
static void quantize(Weights* weights, float* values) {
  const int64_t rows = weights->codes.shape[1];
  const int64_t columns = 2 * weights->codes.shape[2];
  const size_t count = (size_t)(kExperts * rows * columns);
  raggedmm_tensor source = describe(RAGGEDMM_FLOAT32, kExperts, rows, columns);
  source.data = new_copy(values, count * sizeof(float));
  weights->codes.data = new_memory(count / 2);
  weights->scale.data = new_memory(count / kScaleBlock);
  const raggedmm_quantize_args args = {
      .struct_size = sizeof args, .values = &source, .data = &weights->codes, .scales = &weights->scales};
  check(raggedmm_quantize(&args));
  free_memory(source.data);
}

static float tokens[kTokens][kHidden];
static float gate_up[kExperts][2 * kFeatures][kHidden];
static float down[kExperts][kHidden][kFeatures];
static int32_t ids[kTokens][kTopK] = {{0, 1}, {3, 1}, {2, 0}, {3, 3}, {1, -1}}; /* -1 is skipped */
static float router_weights[kTokens][kTopK] = {{.5F, .5F}, {.75F, .25F}, {1, 2}, {.5F, .25F}, {1, 1}};

/* One of five values that MXFP4 holds exactly. */
static float pattern(int index) { return (float)(index * index % 13 % 5 - 2) / 8; }

static void fill(void) {
  for (int h = 0; h < kHidden; ++h) {
    for (int token = 0; token < kTokens; ++token) tokens[token][h] = 4 * pattern(7 * token + h);
    for (int expert = 0; expert < kExperts; ++expert) {
      for (int i = 0; i < 2 * kFeatures; ++i) gate_up[expert][i][h] = pattern(expert + 3 * i + h);
      for (int i = 0; i < kFeatures; ++i) down[expert][h][i] = pattern(5 * expert + i + 2 * h);
    }
  }
}

static void add_expert(int token, int slot, float sums[kHidden]) {
  const int expert = ids[token][slot];
  for (int i = 0; expert >= 0 && i < kFeatures; ++i) {
    float gate = 0;
    float up = 0;
    for (int h = 0; h < kHidden; ++h) {
      gate += gate_up[expert][i][h] * tokens[token][h];
      up += gate_up[expert][kFeatures + i][h] * tokens[token][h];
    }
    for (int h = 0; h < kHidden; ++h)
      sums[h] += router_weights[token][slot] * down[expert][h][i] * gate / (1 + expf(-gate)) * up;
  }
}

/* Relative, against the layer by its definition. */
static float error_of(int token, const uint16_t result[kHidden]) {
  float expected[kHidden] = {0};
  float error = 0;
  float size = 0;
  for (int slot = 0; slot < kTopK; ++slot) add_expert(token, slot, expected);
  for (int h = 0; h < kHidden; ++h) {
    error = hypotf(error, float_of(result[h]) - expected[h]);
    size = hypotf(size, expected[h]);
  }
  return error / size;
}

int main(void) {
  Weights first;
  Weights second;
  describe_weights(&first, (int64_t)2 * kFeatures, kHidden);
  describe_weights(&second, kHidden, kFeatures);
  raggedmm_tensor x = describe(RAGGEDMM_BFLOAT16, kTokens, kHidden, 0);
  raggedmm_tensor out = x;
  raggedmm_tensor topk_ids = describe(RAGGEDMM_INT32, kTokens, kTopK, 0);
  raggedmm_tensor topk_weights = describe(RAGGEDMM_FLOAT32, kTokens, kTopK, 0);
  const raggedmm_experts experts = {.struct_size = sizeof experts,
                                    .gate_up = &first.codes,
                                    .down = &second.codes,
                                    .gate_up_scales = &first.scales,
                                    .down_scales = &second.scales};
  raggedmm_layer_args args = {.struct_size = sizeof args,
                              .x = &x,
                              .out = &out,
                              .topk_ids = &topk_ids,
                              .router_weights = &topk_weights,
                              .experts = &experts,
                              .activation = RAGGEDMM_SWIGLU};

  raggedmm_plan plan = {.struct_size = sizeof plan};
  check(raggedmm_layer_plan(&args, NULL, &plan));
  require(plan.variant != NULL, "the weights need another layout");
  printf("the layer starts with %s, and needs %zu bytes of workspace\n", plan.variant, plan.workspace_bytes);
  args.workspace = new_memory(plan.workspace_bytes);
  args.workspace_bytes = plan.workspace_bytes;

  uint16_t rows[kTokens][kHidden];
  fill();
  for (int i = 0; i < kTokens * kHidden; ++i)
    rows[i / kHidden][i % kHidden] = bfloat16_of(tokens[i / kHidden][i % kHidden]);
  quantize(&first, (float*)gate_up);
  quantize(&second, (float*)down);
  x.data = new_copy(rows, sizeof rows);
  out.data = new_memory(sizeof rows);
  topk_ids.data = new_copy(ids, sizeof ids);
  topk_weights.data = new_copy(router_weights, sizeof router_weights);

  check(raggedmm_moe_experts(&args)); /* on the default stream */
  copy(rows, out.data, sizeof rows);

  for (int token = 0; token < kTokens; ++token) {
    printf("token %d errs by %.4f\n", token, error_of(token, rows[token]));
    require(error_of(token, rows[token]) < 0.02F, "wrong result");
  }
  void* const all[] = {args.workspace,    x.data,           out.data,         topk_ids.data,
                       topk_weights.data, first.codes.data, first.scale.data, second.codes.data,
                       second.scale.data};
  for (size_t i = 0; i < sizeof all / sizeof all[0]; ++i) free_memory(all[i]);
  return EXIT_SUCCESS;
}
