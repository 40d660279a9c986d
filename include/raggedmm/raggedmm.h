/* raggedmm: grouped matrix products for Mixture-of-Experts models.
 *
 * The caller owns the stream, the output and the workspace. A GPU call only enqueues kernels, so it can be
 * captured in a CUDA graph. Every function may be called from any thread. docs/interface.md has the details.
 *
 * Zero is the default of every field. A struct that may grow leads with its size: set it with sizeof. */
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
  RAGGEDMM_RUNTIME_ERROR = 4,  /* CUDA or the system failed */
  RAGGEDMM_BAD_DEVICE_DATA = 5 /* from raggedmm_check_device_errors() */
} raggedmm_status;

enum raggedmm_dtype {
  RAGGEDMM_BFLOAT16 = 1,
  RAGGEDMM_FLOAT16 = 2,
  RAGGEDMM_FLOAT32 = 3,
  RAGGEDMM_INT32 = 4,
  RAGGEDMM_INT64 = 5,
  RAGGEDMM_UINT8 = 6
};

enum raggedmm_memory {
  RAGGEDMM_CPU = 1,
  RAGGEDMM_CUDA = 2,
  /* For offs and counts: host memory that is read during the call and travels in kernel arguments. */
  RAGGEDMM_BY_VALUE = 3
};

#define RAGGEDMM_MAX_RANK 3

/* A strided view. Its layout never changes, so it carries no size. */
typedef struct raggedmm_tensor {
  void* data;
  int32_t dtype;  /* raggedmm_dtype */
  int32_t memory; /* raggedmm_memory */
  int32_t device; /* the CUDA device's index */
  int32_t rank;
  int64_t shape[RAGGEDMM_MAX_RANK];
  int64_t strides[RAGGEDMM_MAX_RANK]; /* in elements, not negative */
} raggedmm_tensor;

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
  void* workspace;               /* device memory that no concurrent call uses; need not be initialised */
  size_t workspace_bytes;
  void* stream;        /* a cudaStream_t */
  int64_t mat_b_count; /* not zero: mat_b points to a list of this many matrices */
  int64_t out_count;   /* likewise for out */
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
   * row-major or all column-major. */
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

/* Writes `bytes` bytes of host memory to `out`, a dense RAGGEDMM_UINT8 vector of that length, at any
 * alignment. On a GPU they travel in kernel arguments: `data` is free on return, and a graph keeps what it
 * captured. */
RAGGEDMM_API raggedmm_status raggedmm_load_value_on_device(const void* data, size_t bytes,
                                                           const raggedmm_tensor* out, void* stream);

/* The same for `count` addresses. `out` is a dense RAGGEDMM_INT64 vector of that length. */
RAGGEDMM_API raggedmm_status raggedmm_load_data_ptrs_on_device(const void* const* pointers, size_t count,
                                                               const raggedmm_tensor* out, void* stream);

/* Waits for every GPU that the library has used, then reports and clears what their kernels found wrong. */
RAGGEDMM_API raggedmm_status raggedmm_check_device_errors(void);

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
