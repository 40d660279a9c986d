/* raggedmm: grouped matrix products for Mixture-of-Experts models.
 *
 * The caller owns the stream, the output and the workspace. A GPU call only enqueues kernels, so it can be
 * captured in a CUDA graph. Every function may be called from any thread. docs/interface.md has the details.
 *
 * A struct that may grow leads with its size: set it with sizeof. Zero is the default of its other fields.
 * A raggedmm_tensor has no defaults. */
#ifndef RAGGEDMM_RAGGEDMM_H_
#define RAGGEDMM_RAGGEDMM_H_

#include <stddef.h>
#include <stdint.h>

#define RAGGEDMM_VERSION "0.1.0"
#define RAGGEDMM_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*): this header is C99 */

/* After any status but OK, raggedmm_last_error() says what was wrong. A refused call writes nothing. */
typedef enum raggedmm_status {
  RAGGEDMM_OK = 0,
  RAGGEDMM_INVALID_ARGUMENT = 1,
  RAGGEDMM_UNSUPPORTED_LAYOUT = 2, /* an operand needs a copy first: see raggedmm_plan */
  RAGGEDMM_UNSUPPORTED_DEVICE = 3,
  RAGGEDMM_RUNTIME_ERROR = 4,   /* CUDA or the system failed */
  RAGGEDMM_BAD_DEVICE_DATA = 5, /* from raggedmm_check_device_errors() */
  RAGGEDMM_INTERRUPTED = 6      /* see raggedmm_set_interrupt_check(); the outputs are partly written */
} raggedmm_status;

enum raggedmm_dtype {
  RAGGEDMM_BFLOAT16 = 1,
  RAGGEDMM_FLOAT16 = 2,
  RAGGEDMM_FLOAT32 = 3,
  RAGGEDMM_INT32 = 4,
  RAGGEDMM_INT64 = 5,
  RAGGEDMM_UINT8 = 6,
  RAGGEDMM_FLOAT8_E4M3 = 7,
  RAGGEDMM_FLOAT8_E8M0 = 8
};

enum raggedmm_memory {
  RAGGEDMM_CPU = 1,
  RAGGEDMM_CUDA = 2,
  /* For offs and counts: host memory that is read during the call and travels in kernel arguments. */
  RAGGEDMM_BY_VALUE = 3
};

#define RAGGEDMM_MAX_RANK 3
#define RAGGEDMM_MAX_EXTENT 2147482624 /* of any dimension: 2^31 - 1024 */
#define RAGGEDMM_MAX_GROUPS 536870912  /* 2^29 */

/* A stride of zero that is meant. Several elements whose strides are all a plain zero are refused. */
#define RAGGEDMM_BROADCAST INT64_MIN

/* A strided view. Its layout never changes, so it carries no size. */
typedef struct raggedmm_tensor {
  void* data;     /* a plan accepts NULL, and takes it for an address that is aligned to 16 bytes */
  int32_t dtype;  /* raggedmm_dtype */
  int32_t memory; /* raggedmm_memory */
  int32_t device; /* the CUDA device's index */
  int32_t rank;
  int64_t shape[RAGGEDMM_MAX_RANK];
  int64_t strides[RAGGEDMM_MAX_RANK]; /* in elements, not negative */
} raggedmm_tensor;

/* docs/quantized.md has each format's dtypes and shapes. */
enum raggedmm_format {
  RAGGEDMM_FP8_1X128 = 1,
  RAGGEDMM_FP8_128X128 = 2,
  RAGGEDMM_FP8_ROW = 3,
  RAGGEDMM_FP8_TENSOR = 4,
  RAGGEDMM_MXFP8 = 5,
  RAGGEDMM_MXFP4 = 6,
  RAGGEDMM_NVFP4 = 7,
  RAGGEDMM_INT4 = 8
};

/* What makes a tensor of codes a quantized operand. Its blocks run along the reduction, where 4-bit codes lie
 * two to a byte. For a list of codes, the two pointers are to lists of the same length. */
typedef struct raggedmm_scales {
  size_t struct_size;
  int32_t format;      /* raggedmm_format */
  int32_t is_prepared; /* not zero: the codes come from their format's raggedmm_prepare */
  /* As checkpoints store it, with the reduction last, even where the codes are passed transposed. Trailing
   * dimensions of size 1 may be left out. */
  const raggedmm_tensor* scale;
  const raggedmm_tensor* global_scale; /* for RAGGEDMM_NVFP4: a scalar, or [G] */
  /* Not zero, for mat_b only: it is passed as it is stored, so its blocks lie across the reduction. That
   * gives an input gradient. Beside BF16 rows, FP32 scales are then rounded into BF16 weights. FP8 rows take
   * square blocks, whose codes a GPU first transposes into the workspace, unless they are column-major. */
  int64_t blocks_lie_across;
  const raggedmm_tensor* zero_point; /* for RAGGEDMM_INT4: bytes in the shape of `scale`, or NULL for 8 */
} raggedmm_scales;

/* How much L2 fetches around each request of an operand's loads. */
enum raggedmm_l2_promotion {
  RAGGEDMM_L2_PROMOTION_DEFAULT = 0,
  RAGGEDMM_L2_PROMOTION_NONE = 1,
  RAGGEDMM_L2_PROMOTION_64 = 2,
  RAGGEDMM_L2_PROMOTION_128 = 3,
  RAGGEDMM_L2_PROMOTION_256 = 4
};

/* How soon L2 should give up a tensor's lines. */
enum raggedmm_eviction {
  RAGGEDMM_EVICT_DEFAULT = 0,
  RAGGEDMM_EVICT_NORMAL = 1,
  RAGGEDMM_EVICT_FIRST = 2,
  RAGGEDMM_EVICT_LAST = 3
};

enum raggedmm_schedule {
  RAGGEDMM_SCHEDULE_DEFAULT = 0,
  RAGGEDMM_SCHEDULE_STATIC = 1, /* tiles are dealt round robin */
  RAGGEDMM_SCHEDULE_DYNAMIC = 2 /* each SM draws its next tile from a counter in the workspace */
};

/* Overrides of the library's choices. They change the speed of a GPU call, never its result. */
typedef struct raggedmm_tuning {
  size_t struct_size;
  const char* variant;    /* one of raggedmm_variant_name() */
  int32_t max_sms;        /* leaves the other SMs free */
  int32_t schedule;       /* raggedmm_schedule */
  int32_t band;           /* how many row tiles advance across the columns together */
  int32_t l2_promotion_a; /* raggedmm_l2_promotion */
  int32_t l2_promotion_b;
  int32_t eviction_a; /* raggedmm_eviction */
  int32_t eviction_b;
  int32_t eviction_out;
} raggedmm_tuning;

/*   mat_a      mat_b      groups split                             out        bias
 *   [M, K]     [G, K, N]  the rows of mat_a                        [M, N]     [G, N]
 *   [M, K]     [K, N]     the reduction                            [G, M, N]  [G, N]
 *   [G, M, K]  [K, N]     the columns of mat_b                     [M, N]     [G, M]
 *   [G, M, K]  [G, K, N]  nothing; counts may limit each one's rows  [G, M, N]  [G, N]
 *
 * In the first form mat_b may be a list of G [K, N], and in the second out may be a list of G [M, N]. The
 * tensor structs are read during the call only. */
typedef struct raggedmm_grouped_mm_args {
  size_t struct_size;
  const raggedmm_tensor* mat_a;
  const raggedmm_tensor* mat_b;
  const raggedmm_tensor* out;
  const raggedmm_tensor* offs;   /* [G] cumulative ends, or NULL */
  const raggedmm_tensor* counts; /* [G] sizes, or NULL */
  const raggedmm_tensor* bias;   /* or NULL */
  const raggedmm_tuning* tuning; /* or NULL */
  int64_t accumulate;            /* not zero: add into out */
  void* workspace; /* device memory that no tensor and no concurrent call uses; need not be initialised */
  size_t workspace_bytes;
  void* stream;        /* a cudaStream_t */
  int64_t mat_b_count; /* not zero: mat_b points to a list of this many matrices */
  int64_t out_count;   /* likewise for out */
  /* Or NULL. The third form takes none. The second takes FP8 blocks, or RAGGEDMM_MXFP8 with groups that end
   * at multiples of 128. */
  const raggedmm_scales* scales_a;
  const raggedmm_scales* scales_b;
} raggedmm_grouped_mm_args;

/* outs[i] = mats_a[i] * mats_b[i]. Each product has its own sizes, addresses and strides. */
typedef struct raggedmm_grouped_mm_list_args {
  size_t struct_size;
  int64_t count;
  const raggedmm_tensor* mats_a;
  const raggedmm_tensor* mats_b;
  const raggedmm_tensor* outs;
  const raggedmm_tuning* tuning; /* or NULL */
  int64_t accumulate;
  void* workspace;
  size_t workspace_bytes;
  void* stream;
} raggedmm_grouped_mm_list_args;

#define RAGGEDMM_WORKSPACE_ALIGNMENT 128

/* What a call would need, and what it would run. */
typedef struct raggedmm_plan {
  size_t struct_size;
  size_t workspace_bytes;
  const char* variant; /* a static string; NULL while an operand needs a copy */
  /* Not zero: the GPU cannot read this operand in place. Copy it to a 16-byte aligned buffer whose strides
   * are multiples of 16 bytes, but for one of 1 that the groups do not split. A list's matrices must be all
   * row-major or all column-major. Codes, and one-byte scales, must be dense along the reduction. */
  int32_t copy_a;
  int32_t copy_b;
} raggedmm_plan;

/* Checks the arguments and fills `plan`. It ignores the workspace and the stream. */
RAGGEDMM_API raggedmm_status raggedmm_grouped_mm_plan(const raggedmm_grouped_mm_args* args,
                                                      raggedmm_plan* plan);

/* Enqueues the product on the stream, or computes it before returning if the tensors are on the CPU. */
RAGGEDMM_API raggedmm_status raggedmm_grouped_mm(const raggedmm_grouped_mm_args* args);

RAGGEDMM_API raggedmm_status raggedmm_grouped_mm_list_plan(const raggedmm_grouped_mm_list_args* args,
                                                           raggedmm_plan* plan);
RAGGEDMM_API raggedmm_status raggedmm_grouped_mm_list(const raggedmm_grouped_mm_list_args* args);

/* The router. docs/block.md has the details. */

enum raggedmm_score { RAGGEDMM_SOFTMAX = 0, RAGGEDMM_SIGMOID = 1, RAGGEDMM_SQRT_SOFTPLUS = 2 };

#define RAGGEDMM_MAX_ROUTED_EXPERTS 4096

/* Experts are ranked by score plus choice_bias, and a tie goes to the lower index. Logits and both biases may
 * have any floating-point dtype. */
typedef struct raggedmm_route_args {
  size_t struct_size;
  const raggedmm_tensor* logits;      /* [T, E]. With a router, it is NULL or is written, in logits_dtype */
  const raggedmm_tensor* x;           /* [T, H]. These three are NULL, or give the logits */
  const raggedmm_tensor* router;      /* [E, H], in the dtype of x */
  const raggedmm_tensor* router_bias; /* [E], or NULL */
  const raggedmm_tensor* choice_bias; /* [E], or NULL */
  const raggedmm_tensor* ids;         /* [T, top_k], dense int32, from best to worst */
  const raggedmm_tensor* weights;     /* [T, top_k], dense FP32 */
  const raggedmm_tensor* counts;      /* [E], dense int32, or NULL */
  int32_t top_k;
  int32_t score;        /* raggedmm_score */
  int32_t groups;       /* by default 1 */
  int32_t top_groups;   /* by default 1: how many groups take part */
  int32_t group_rank;   /* by default 2: a group ranks by the sum of this many of its best */
  int32_t normalizes;   /* not zero: a token's weights are divided by their sum plus 1e-20 */
  double scale;         /* of the weights; it has no default */
  int64_t logits_dtype; /* the raggedmm_dtype that a router's logits are rounded to; by default FP32 */
  void* workspace;
  size_t workspace_bytes;
  void* stream;
} raggedmm_route_args;

RAGGEDMM_API raggedmm_status raggedmm_route_plan(const raggedmm_route_args* args, raggedmm_plan* plan);
RAGGEDMM_API raggedmm_status raggedmm_route(const raggedmm_route_args* args);

/* From the FP32 gradient of the weights, writes that of the logits. Of the tensors in `args`, it reads the
 * logits and the ids. */
RAGGEDMM_API raggedmm_status raggedmm_route_backward(const raggedmm_route_args* args,
                                                     const raggedmm_tensor* grad_weights,
                                                     const raggedmm_tensor* grad_logits);

/* The experts layer. docs/layer.md has the details. */

/* With g = min(gate, limit) and u = clamp(up, -limit, limit): */
enum raggedmm_activation {
  RAGGEDMM_SWIGLU = 0,     /* g * sigmoid(g) * u */
  RAGGEDMM_GPT_OSS = 1,    /* g * sigmoid(alpha * g) * (u + 1) */
  RAGGEDMM_GEGLU = 2,      /* gelu(g) * u */
  RAGGEDMM_GEGLU_TANH = 3, /* the same, with gelu by tanh */
  RAGGEDMM_RELU2 = 4,      /* max(gate, 0)^2; there is no up half */
  RAGGEDMM_SWIGLUSTEP = 5, /* min(gate * sigmoid(gate), limit) * u */
  RAGGEDMM_SITU = 6,       /* alpha * tanh(gate / alpha) * sigmoid(gate) * limit * tanh(up / limit) */
  RAGGEDMM_REGLU2 = 7,     /* max(gate, 0)^2 * up */
  RAGGEDMM_SILU = 8,       /* these three have no up half either */
  RAGGEDMM_GELU = 9,
  RAGGEDMM_GELU_TANH = 10
};

/* Of the rows of gate_up. */
enum raggedmm_gate_up_order { RAGGEDMM_GATE_FIRST = 0, RAGGEDMM_UP_FIRST = 1, RAGGEDMM_INTERLEAVED = 2 };

enum raggedmm_fusion { RAGGEDMM_FUSION_DEFAULT = 0, RAGGEDMM_FUSE = 1, RAGGEDMM_DO_NOT_FUSE = 2 };

/* Flags of a layer that trains in FP8, which needs the first or the last. See docs/fp8-training.md. */
enum raggedmm_recipe {
  /* The weights are raggedmm_cast_weights' `data`, or in a backward pass a column-major view of its
   * `transposed`. They get gradients, as their masters would. */
  RAGGEDMM_BLOCK_FP8 = 1,
  RAGGEDMM_POWER_OF_TWO_SCALES = 2,
  RAGGEDMM_BF16_WEIGHT_GRADIENTS = 4, /* their products take 16-bit operands */
  /* `preactivations` are RAGGEDMM_UINT8. A row has its W codes, rounded up to 16, and then ceil(W / 128) FP32
   * scales; and is rounded up to 32 bytes in all. */
  RAGGEDMM_FP8_PREACTIVATIONS = 8,
  /* As the first, with casts to RAGGEDMM_MXFP8. A backward pass takes their `transposed_scale`. Of the other
   * flags, it takes only RAGGEDMM_BF16_WEIGHT_GRADIENTS. */
  RAGGEDMM_MXFP8_RECIPE = 16
};

/* A low-rank adapter, or its gradients. Expert e adds scale * b[e] * (a[e] * x) to its weights' product. Both
 * matrices may have any strides, and the dtype of x or FP32. */
typedef struct raggedmm_lora {
  size_t struct_size;
  const raggedmm_tensor* a; /* [E, r, in] */
  const raggedmm_tensor* b; /* [E, out, r] */
  double scale;             /* it has no default, and gradients ignore it */
} raggedmm_lora;

#define RAGGEDMM_MAX_LORA_RANK 4096

/* The experts' parameters, or their gradients. Matrices may be row- or column-major. */
typedef struct raggedmm_experts {
  size_t struct_size;
  const raggedmm_tensor* gate_up;      /* [E, 2I, H]; or [E, I, H], if there is `up` or no up half */
  const raggedmm_tensor* up;           /* [E, I, H], or NULL */
  const raggedmm_tensor* down;         /* [E, H, I] */
  const raggedmm_tensor* gate_up_bias; /* a value for each row of each matrix, or NULL */
  const raggedmm_tensor* up_bias;
  const raggedmm_tensor* down_bias;
  int64_t gate_up_count; /* not zero: gate_up points to a list of this many matrices */
  int64_t up_count;
  int64_t down_count;
  const raggedmm_scales* gate_up_scales; /* or NULL */
  const raggedmm_scales* up_scales;
  const raggedmm_scales* down_scales;
  const raggedmm_lora* gate_up_lora; /* or NULL */
  const raggedmm_lora* up_lora;
  const raggedmm_lora* down_lora;
} raggedmm_experts;

/* raggedmm_moe_experts takes topk_ids. raggedmm_grouped_mlp takes offs or counts, for rows that are sorted.
 * raggedmm_moe_block takes `route`. */
typedef struct raggedmm_layer_args {
  size_t struct_size;
  const raggedmm_tensor* x;        /* [T, H] */
  const raggedmm_tensor* out;      /* [T, H]. It may be x or addend. A backward pass ignores it */
  const raggedmm_tensor* topk_ids; /* [T, top_k] */
  const raggedmm_tensor* offs;     /* [E] */
  const raggedmm_tensor* counts;
  const raggedmm_tensor* router_weights; /* [T, top_k], or [T] for sorted rows; NULL for ones */
  const raggedmm_experts* experts;
  /* NULL, or [T * top_k, 2I] ([T * top_k, I] with no up half): what a forward pass keeps for a backward one.
   * Its last rows, one for each skipped pair, hold nothing of use. With adapters its rows are aligned to 16
   * bytes, and have at least that width and each adapter's r, each rounded up to a multiple of 8. */
  const raggedmm_tensor* preactivations;
  const raggedmm_tuning* tuning; /* or NULL; a variant is forced on the products that it suits */
  int32_t activation;            /* raggedmm_activation */
  int32_t gate_up_order;         /* raggedmm_gate_up_order */
  float alpha;                   /* by default 1.702 for RAGGEDMM_GPT_OSS, and 4 for RAGGEDMM_SITU */
  float limit;                   /* by default 7 for GPT_OSS and SWIGLUSTEP, 25 for SITU, and else none */
  int32_t weight_on_input;       /* not zero: router weights scale an expert's input, not its output */
  int32_t fuse_gather;           /* raggedmm_fusion; like tuning, these two change no result */
  int32_t fuse_activation;
  void* workspace; /* on the tensors' device, even if that is the CPU */
  size_t workspace_bytes;
  void* stream;
  int64_t activation_format; /* a raggedmm_format for the inputs of both products, or zero */
  /* NULL, or buffers that a backward pass adds the weights' gradients to. Each has its weights' shape and
   * form, and their dtype or FP32. It holds no bias, scales or adapter. A forward pass only checks them. */
  const raggedmm_experts* grad_buffers;
  /* Each is NULL, or joins the FP32 sum of a token's experts: shared_output, [T, H], times shared_weights, an
   * FP32 [T] or NULL for ones; and then addend, [T, H]. A backward pass ignores them. */
  const raggedmm_tensor* shared_output;
  const raggedmm_tensor* shared_weights;
  const raggedmm_tensor* addend;
  const raggedmm_tensor* expert_map; /* NULL, or dense int32: each id's expert, or -1 for none */
  /* Not zero: there are rows for only this many pairs, here and in preactivations. More are reported, and
   * their tokens become NaN. */
  int64_t capacity;
  int64_t slab_rows;               /* not zero, with counts: expert e's rows start at e * slab_rows */
  const raggedmm_scales* x_scales; /* or NULL. With them x holds codes, and the rest is BF16 */
  /* The rest is for raggedmm_moe_block. Its route's x, workspace and stream are ignored, and its ids and
   * weights may be NULL. */
  const raggedmm_route_args* route;
  const raggedmm_experts* shared; /* NULL, or one expert of any width that takes every token */
  const raggedmm_tensor*
      shared_gate; /* NULL, or [1, H]: the sigmoid of its product with x scales that expert */
  int64_t recipe;  /* raggedmm_recipe, or zero */
  /* NULL, or an FP32 [2] for RAGGEDMM_NVFP4 rows: calibrated global scales for the inputs of gate_up and of
   * down, in place of the batch's own. A quantized x and a shared expert keep theirs. A backward pass ignores
   * it. */
  const raggedmm_tensor* activation_scales;
} raggedmm_layer_args;

/* Each gradient has the shape of what it belongs to, and its dtype or, for the experts', FP32. One that is
 * NULL is not computed. */
typedef struct raggedmm_layer_gradients {
  size_t struct_size;
  const raggedmm_tensor* out; /* the one that is read */
  const raggedmm_tensor* x;
  const raggedmm_tensor* router_weights;
  const raggedmm_experts* experts;
  /* For a caller who multiplies the weights' gradients later. Each has a row for each pair, in the order of
   * raggedmm_dispatch, aligned to 16 bytes. */
  const raggedmm_tensor* preactivations; /* their gradient, with `up`'s from column I rounded up to 8 */
  const raggedmm_tensor* activations;    /* [T * top_k, I], times any router weight of the output */
} raggedmm_layer_gradients;

/* Plans any forward pass if `gradients` is NULL, and else the backward pass. `variant` is that of its
 * first product. copy_a stands for gate_up and up, and copy_b for down. */
RAGGEDMM_API raggedmm_status raggedmm_layer_plan(const raggedmm_layer_args* args,
                                                 const raggedmm_layer_gradients* gradients,
                                                 raggedmm_plan* plan);

/* A workspace that serves this forward pass, and the same one with any fewer tokens. */
RAGGEDMM_API raggedmm_status raggedmm_layer_workspace_bytes(const raggedmm_layer_args* args, size_t* bytes);

RAGGEDMM_API raggedmm_status raggedmm_moe_block(const raggedmm_layer_args* args);
RAGGEDMM_API raggedmm_status raggedmm_moe_experts(const raggedmm_layer_args* args);
RAGGEDMM_API raggedmm_status raggedmm_grouped_mlp(const raggedmm_layer_args* args);

/* `args` are those of the forward pass, with the preactivations that it wrote. */
RAGGEDMM_API raggedmm_status raggedmm_layer_backward(const raggedmm_layer_args* args,
                                                     const raggedmm_layer_gradients* gradients);

/* The layer's first and last steps, for experts of your own. A token and one of its slots make a pair, and
 * each pair gets a row, in order of expert. */
typedef struct raggedmm_routing_args {
  size_t struct_size;
  const raggedmm_tensor* tokens;         /* [T, H] */
  const raggedmm_tensor* rows;           /* [T * top_k, H]; with fewer rows, as for a capacity */
  const raggedmm_tensor* row_of_pair;    /* [T, top_k], dense int32; negative for a skipped pair */
  const raggedmm_tensor* router_weights; /* [T, top_k]; NULL for ones */
  const raggedmm_tensor* topk_ids;       /* these two are for raggedmm_dispatch only */
  const raggedmm_tensor* offs;           /* [E], dense int32 */
  void* workspace;                       /* for raggedmm_dispatch with topk_ids */
  size_t workspace_bytes;
  void* stream;
  /* These two are for raggedmm_dispatch with topk_ids, too. */
  const raggedmm_tensor* expert_map; /* or NULL */
  int64_t
      slab_rows; /* not zero: expert e has this many rows, from e * slab_rows. Unused ones are not written */
} raggedmm_routing_args;

/* Writes rows: each pair's token times its weight, and zeros for a skipped pair. With topk_ids, it first
 * sorts the pairs, and writes row_of_pair and offs. Every other call takes a row_of_pair that was written so.
 */
RAGGEDMM_API raggedmm_status raggedmm_dispatch_plan(const raggedmm_routing_args* args, raggedmm_plan* plan);
RAGGEDMM_API raggedmm_status raggedmm_dispatch(const raggedmm_routing_args* args);

/* Writes tokens: the weighted sum of each one's rows. */
RAGGEDMM_API raggedmm_status raggedmm_combine(const raggedmm_routing_args* args);

/* Writes router_weights: each pair's row times its token, which is the weight's gradient in both of those. */
RAGGEDMM_API raggedmm_status raggedmm_dot_pairs(const raggedmm_routing_args* args);

/* Between values and a quantized tensor. Both are [R, K] or [G, R, K], but for 4-bit data's K / 2. */
typedef struct raggedmm_quantize_args {
  size_t struct_size;
  const raggedmm_tensor* values;
  const raggedmm_tensor* data;
  const raggedmm_scales* scales;
  /* The rest, but for the stream, is for quantizing. */
  const raggedmm_tensor* counts; /* NULL, or [G] on the device: each matrix's later rows count as zeros */
  int32_t floors_scales;         /* not zero: MX scales follow the OCP rule, rather than round up */
  int32_t has_global_scale;      /* not zero: NVFP4's global scale is read, not written */
  void* workspace;
  size_t workspace_bytes;
  void* stream;
  int64_t power_of_two_scales; /* not zero: the FP32 scales of blocks or rows are rounded up to those */
} raggedmm_quantize_args;

/* Writes the data, whose rows must be dense, and the scales. The CPU and a GPU write the same bytes. */
RAGGEDMM_API raggedmm_status raggedmm_quantize_plan(const raggedmm_quantize_args* args, raggedmm_plan* plan);
RAGGEDMM_API raggedmm_status raggedmm_quantize(const raggedmm_quantize_args* args);

/* Writes the values. */
RAGGEDMM_API raggedmm_status raggedmm_dequantize(const raggedmm_quantize_args* args);

/* Master weights to a recipe's format, for both directions in one pass. FP32 is rounded to BF16 first. */
typedef struct raggedmm_cast_args {
  size_t struct_size;
  const raggedmm_tensor* weights;    /* [E, N, K] */
  int64_t weights_count;             /* not zero: that points to a list of this many matrices */
  const raggedmm_tensor* data;       /* [E, N, K] with dense rows, or NULL */
  const raggedmm_tensor* transposed; /* [E, K, N] with dense rows, or NULL */
  const raggedmm_tensor* scale;      /* [E, ceil(N / 128), ceil(K / 128)], or for MXFP8 [E, N, K / 32] */
  int64_t power_of_two_scales;
  void* workspace;
  size_t workspace_bytes;
  void* stream;
  int64_t format;                          /* RAGGEDMM_FP8_128X128, which is the default, or RAGGEDMM_MXFP8 */
  const raggedmm_tensor* transposed_scale; /* [E, K, N / 32] beside MXFP8's `transposed`, and else NULL */
} raggedmm_cast_args;

RAGGEDMM_API raggedmm_status raggedmm_cast_weights_plan(const raggedmm_cast_args* args, raggedmm_plan* plan);
RAGGEDMM_API raggedmm_status raggedmm_cast_weights(const raggedmm_cast_args* args);

/* An operand of an FP8 weight gradient: the values' transpose, with each group padded by zeros to a
 * multiple of 128. P is R + 127 G, rounded down to a multiple of 128. FP32 is rounded to BF16 first. */
typedef struct raggedmm_columns_args {
  size_t struct_size;
  const raggedmm_tensor* values;      /* [R, C] */
  const raggedmm_tensor* offs;        /* [G], or NULL */
  const raggedmm_tensor* counts;      /* [G], or NULL */
  const raggedmm_tensor* data;        /* [C, P], with dense rows */
  const raggedmm_scales* scales;      /* RAGGEDMM_FP8_1X128, RAGGEDMM_FP8_128X128 or RAGGEDMM_MXFP8 */
  const raggedmm_tensor* padded_offs; /* [G], dense int32: where each group ends, among the P */
  int64_t power_of_two_scales;
  void* workspace;
  size_t workspace_bytes;
  void* stream;
} raggedmm_columns_args;

RAGGEDMM_API raggedmm_status raggedmm_quantize_columns_plan(const raggedmm_columns_args* args,
                                                            raggedmm_plan* plan);
RAGGEDMM_API raggedmm_status raggedmm_quantize_columns(const raggedmm_columns_args* args);

/* Reorder 4-bit weights, with a K that is a multiple of 32, so that a GPU expands them faster. `out` is like
 * `data`. The first is for MXFP4 and NVFP4. */
RAGGEDMM_API raggedmm_status raggedmm_prepare(const raggedmm_tensor* data, const raggedmm_tensor* out,
                                              void* stream);
RAGGEDMM_API raggedmm_status raggedmm_prepare_int4(const raggedmm_tensor* data, const raggedmm_tensor* out,
                                                   void* stream);

/* Writes one-byte scales, [R, C] or [G, R, C], in the 128x4 swizzle, with zeros for padding. `out` is a dense
 * vector, aligned to 16 bytes, with 512 * ceil(C / 4) bytes for each block of rows. A matrix has ceil(R /
 * 128) of those. With `offs`, [G] on the device, it has G - 1 more, and group g starts at block start / 128 +
 * g. */
RAGGEDMM_API raggedmm_status raggedmm_swizzle_scales(const raggedmm_tensor* scale,
                                                     const raggedmm_tensor* offs, const raggedmm_tensor* out,
                                                     void* stream);

enum raggedmm_transform {
  RAGGEDMM_MXFP8_ROWWISE = 1,
  RAGGEDMM_MXFP8_COLUMNWISE = 2, /* the scales arrive transposed, [C, R] */
  RAGGEDMM_NVFP4_SCALES = 3
};

/* Swizzles a list of scale matrices, each of its own shape, into one buffer. */
typedef struct raggedmm_transform_args {
  size_t struct_size;
  int64_t transform; /* raggedmm_transform */
  int64_t count;
  const raggedmm_tensor* tensors;
  const raggedmm_tensor* pointers; /* a dense RAGGEDMM_INT64 [count]: where in the buffer each one starts */
  const raggedmm_tensor* buffer;   /* a dense vector of raggedmm_transformed_bytes(), aligned to 16 */
  void* stream;
} raggedmm_transform_args;

/* The first ignores the last three fields. The second takes one launch for each 800 tensors. */
RAGGEDMM_API raggedmm_status raggedmm_transformed_bytes(const raggedmm_transform_args* args, size_t* bytes);
RAGGEDMM_API raggedmm_status
raggedmm_transform_and_load_data_ptrs_on_device(const raggedmm_transform_args* args);

/* Writes `bytes` bytes of host memory to `out`, a dense RAGGEDMM_UINT8 vector of that length, at any
 * alignment. On a GPU they travel in kernel arguments: `data` is free on return, and a graph keeps what it
 * captured. */
RAGGEDMM_API raggedmm_status raggedmm_load_value_on_device(const void* data, size_t bytes,
                                                           const raggedmm_tensor* out, void* stream);

/* The same for `count` addresses. `out` is a dense RAGGEDMM_INT64 vector of that length. */
RAGGEDMM_API raggedmm_status raggedmm_load_data_ptrs_on_device(const void* const* pointers, size_t count,
                                                               const raggedmm_tensor* out, void* stream);

/* Waits for every GPU that the library has used, then reports and clears what their kernels found wrong. On
 * each it looks in this thread's current context, or else in the primary one. */
RAGGEDMM_API raggedmm_status raggedmm_check_device_errors(void);

/* Which kernels a GPU gets: "sm90", "sm100" or "portable". In the environment, RAGGEDMM_SM100=1 allows
 * the second, and RAGGEDMM_BACKEND=portable forces the last. */
RAGGEDMM_API raggedmm_status raggedmm_backend(int32_t device, const char** name);

/* From now on, every thread calls `observer` before each launch; NULL ends that. `kernel` is a static string:
 * a variant, or a step such as "sort". A product on the CPU counts as "cpu", with no blocks. */
typedef void (*raggedmm_launch_observer)(const char* kernel, int32_t blocks);
RAGGEDMM_API void raggedmm_set_launch_observer(raggedmm_launch_observer observer);

/* This thread's calls on the CPU will ask `check` ten times a second, and stop if it is not zero. It may be
 * NULL. Returns the one that it replaces. */
typedef int32_t (*raggedmm_interrupt_check)(void);
RAGGEDMM_API raggedmm_interrupt_check raggedmm_set_interrupt_check(raggedmm_interrupt_check check);

/* The message of this thread's latest failure; valid until its next one. */
RAGGEDMM_API const char* raggedmm_last_error(void);

RAGGEDMM_API const char* raggedmm_version(void);

/* The GPU kernels in this build: none if it was built without CUDA. An index out of range gives NULL. */
RAGGEDMM_API int32_t raggedmm_variant_count(void);
RAGGEDMM_API const char* raggedmm_variant_name(int32_t index);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif /* RAGGEDMM_RAGGEDMM_H_ */
