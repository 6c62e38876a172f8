/* The C ABI through which a shared library adds backends and platforms to Regard.
 *
 * A plugin needs this header alone, links to nothing of Regard's, and exports `regard_plugin`.
 * docs/plugins.md is the guide, and docs/api.md has the contract that a backend must keep.
 *
 * Within a major version nothing here changes; things are only added:
 * - Every struct begins with its own size. A new field goes at the end, and zero in it means what
 *   was meant before it existed. Use REGARD_HAS before reading one that the host may not have.
 * - Structs refer to each other by pointer, and an array of them is an array of pointers.
 * - A backend is refused every feature, dtype and type that it did not declare, or did not know.
 *
 * Whoever allocates frees. No exception may leave a function. Tables and strings last as long as
 * the process, and any function may be called from several threads at once.
 */
#ifndef REGARD_PLUGIN_H
#define REGARD_PLUGIN_H

/* NOLINTBEGIN(modernize-*, performance-enum-size): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define REGARD_PLUGIN_MAJOR 1

#define REGARD_HAS(pointer, type, field) ((pointer)->size > offsetof(type, field))

/* A set holds REGARD_BIT(member) for each of its members. */
#define REGARD_BIT(member) (UINT64_C(1) << (member))

enum {
  REGARD_FLOAT64,
  REGARD_FLOAT32,
  REGARD_FLOAT16,
  REGARD_BFLOAT16,
  REGARD_FLOAT8_E4M3,
  REGARD_FLOAT8_E5M2,
  REGARD_INT32,
  REGARD_INT64,
  REGARD_BOOL,
  REGARD_DTYPE_COUNT
};

enum {
  REGARD_DECODER,
  REGARD_ENCODER,
  REGARD_ENCODER_ONLY,
  REGARD_ENCODER_DECODER,
  REGARD_ATTN_TYPE_COUNT
};

enum {
  REGARD_FEATURE_CAUSAL_OVERRIDE, /* A decoder that is not causal, or another type that is. */
  REGARD_FEATURE_VALUE_SIZE,      /* A value size other than the head size. */
  REGARD_FEATURE_MLA,             /* v is a view of paged k's leading channels. */
  REGARD_FEATURE_SINK,
  REGARD_FEATURE_SPARSE,    /* `indices` */
  REGARD_FEATURE_MM_PREFIX, /* `prefix_ranges` */
  REGARD_FEATURE_WINDOW,
  REGARD_FEATURE_SOFTCAP,
  REGARD_FEATURE_ALIBI,
  REGARD_FEATURE_MASK,
  REGARD_FEATURE_KV_SCALE,
  REGARD_FEATURE_PADDING, /* `starts` on either side, or `lengths` of dense queries. */
  REGARD_FEATURE_LSE,
  REGARD_FEATURE_BATCH_INVARIANT,
  REGARD_FEATURE_UNALIGNED, /* Without it, rows are contiguous and start on 16-byte boundaries. */
  REGARD_FEATURE_BLOCK_MASK,
  REGARD_FEATURE_SEQUENCE_ALIBI, /* `alibi_slopes` is [batch, heads]. */
  REGARD_FEATURE_COUNT
};

enum { REGARD_DENSE, REGARD_RAGGED, REGARD_PAGED };

/* What a function returns. With anything but REGARD_OK, it says why in its RegardMessage. */
typedef int32_t RegardStatus;
enum { REGARD_OK, REGARD_FAILED, REGARD_OUT_OF_MEMORY };

/* The host's buffer for one line of text: `snprintf(why->text, why->capacity, ...)`. */
typedef struct RegardMessage {
  uint64_t size;
  char* text;
  uint64_t capacity;
} RegardMessage;

/* ---- What the host gives. A null pointer stands for an array that was left out. ---- */

typedef struct RegardTensor {
  uint64_t size;
  void* data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[4];
  int64_t strides[4]; /* In elements. They may be zero or negative. */
} RegardTensor;

/* q, k, v and out have four axes, [batch, tokens, heads, size], and lse has three. A ragged array
 * has a first axis of stride 0, so that [sequence, start + i, head] finds a row in either layout.
 * Paged k and v are [blocks, block_size, kv_heads, size]. */
typedef struct RegardTensors {
  uint64_t size;
  const RegardTensor* q;
  const RegardTensor* k;
  const RegardTensor* v;
  const RegardTensor* out; /* May be null when planning. */
  const RegardTensor* lse;
} RegardTensors;

/* Where the sequences of one side, queries or keys, lie. Index arrays are int32 or int64. The host
 * checks what they hold if they are on the CPU; on a device they may hold anything. */
typedef struct RegardSequences {
  uint64_t size;
  int32_t layout;
  int64_t tokens;              /* The token axis; if paged, the most that a table row addresses. */
  int64_t max_length;          /* The caller's bound, else `tokens`. */
  const RegardTensor* offsets; /* [batch + 1], ragged. Without it there is one sequence. */
  const RegardTensor* starts;  /* [batch], dense. Without it each starts at 0. */
  const RegardTensor* lengths; /* [batch]. Without it each ends at `tokens`. */
} RegardSequences;

typedef struct RegardDevice {
  uint64_t size;
  int32_t index;
  int32_t compute_capability; /* Of an NVIDIA GPU: 90 is SM 9.0. */
  int32_t cores;
  const char* product;
} RegardDevice;

/* One batch. It stays valid until its plan is destroyed. Its arrays may hold other values at each
 * run. */
typedef struct RegardRequest {
  uint64_t size;
  const RegardDevice* device;
  const RegardTensors* tensors; /* Runs have these shapes and dtypes. Do not read the data. */
  uint64_t features;            /* The set that it needs. */
  int32_t attn_type;
  int32_t causal;
  int32_t vision;
  int64_t batch_size;
  const RegardSequences* queries;
  const RegardSequences* keys;
  const RegardTensor* block_table; /* [batch, blocks] */
  double scale;
  int64_t window_left; /* -1 is unbounded. `causal` is not folded in. */
  int64_t window_right;
  double softcap;                    /* 0 is none. */
  const RegardTensor* alibi_slopes;  /* [heads], of any float dtype. */
  const RegardTensor* sinks;         /* [heads], of any float dtype. */
  const RegardTensor* mask;          /* [batch, heads, queries, keys] */
  const RegardTensor* prefix_ranges; /* [batch, n, 2] */
  const RegardTensor* indices;       /* [batch, tokens, top_k]; its rows are found as q's are. */
  double k_scale;
  double v_scale;
  const RegardTensor* k_scales; /* [kv_heads], in place of `k_scale`. */
  const RegardTensor* v_scales;
  /* Not in every host: read these only if `features` has REGARD_FEATURE_BLOCK_MASK. */
  const RegardTensor* block_mask; /* Boolean, [batch, heads, query blocks, key blocks]. */
  int64_t block_mask_rows;
  int64_t block_mask_keys;
} RegardRequest;

/* The host gives this zeroed, and `plan` fills in what it needs. */
typedef struct RegardPlan {
  uint64_t size;
  void* state;
  uint64_t workspace_bytes;
  const char* description; /* A few words for reports. The host copies them. */
  uint64_t schedule_bytes; /* Device memory for `prepare`. Not in every host: use REGARD_HAS. */
} RegardPlan;

/* The lengths, offsets and block table now hold what the runs that follow will find. */
typedef struct RegardPreparation {
  uint64_t size;
  const RegardRequest* request;
  void* state;
  void* stream;
  void* schedule; /* `schedule_bytes` on the device, at any alignment; the same at every call. */
} RegardPreparation;

typedef struct RegardRun {
  uint64_t size;
  const RegardRequest* request;
  void* state; /* The plan's. Several runs may share it at once. */
  const RegardTensors* tensors;
  void* stream;    /* A `cudaStream_t` on an NVIDIA GPU. Null is the default queue. */
  void* workspace; /* On the device, at any alignment. */
  void* schedule;  /* Null until the plan is prepared. Not in every host: use REGARD_HAS. */
} RegardRun;

/* ---- What a plugin gives. A field that is zero or null has the default that is named. ---- */

/* The multiples of `step` (1) from `least` (`step`) to `most` (unbounded). */
typedef struct RegardSizes {
  uint64_t size;
  int32_t step;
  int32_t least;
  int32_t most;
  int32_t only_powers_of_two;
} RegardSizes;

typedef struct RegardBackend {
  uint64_t size;
  const char* name;   /* Up to 64 letters, digits and underscores. */
  const char* device; /* "cpu" (the default), "cuda", or a platform's name. */
  void* context;      /* The first argument of each function. */

  uint64_t attn_types;                     /* Decoder. */
  uint64_t dtypes;                         /* float32, float16 and bfloat16. */
  uint64_t kv_cache_dtypes;                /* None but the queries' own. */
  uint64_t features;                       /* None. */
  const RegardSizes* head_sizes;           /* Any. */
  const RegardSizes* block_sizes;          /* None: keys cannot be paged. */
  const RegardSizes* compute_capabilities; /* Any. */

  /* Optional. Fails if the backend cannot run on this device, whatever is asked. */
  RegardStatus (*probe)(void* context, const RegardDevice* device, RegardMessage* why);

  /* Optional. If it fails, selection reports that and moves on to the next backend. */
  RegardStatus (*plan)(void* context, const RegardRequest* request, RegardPlan* plan,
                       RegardMessage* why);

  /* Writes every row of `out`, and of `lse` if there is one, or queues work that will. */
  RegardStatus (*run)(void* context, const RegardRun* run, RegardMessage* why);

  /* Optional. Called once for each plan that was made. */
  void (*destroy)(void* context, void* state);

  /* Optional. For latent attention, they take the place of `head_sizes`. */
  const RegardSizes* latent_head_sizes;
  const RegardSizes* latent_value_sizes;

  /* Optional. Does a step's index work once for all of its runs, or queues it. It may never be
   * called. Once it has been, a run may rely on it, but must stay in bounds if it is stale. */
  RegardStatus (*prepare)(void* context, const RegardPreparation* preparation, RegardMessage* why);
} RegardBackend;

/* A kind of device. The host does arithmetic on its addresses, but never reads through them. */
typedef struct RegardPlatform {
  uint64_t size;
  const char* name; /* As a backend's. Its devices are called "name:0", "name:1" and so on. */
  void* context;
  const RegardDevice* const* devices; /* Those that are present, in order; ends with null. */
  int32_t dlpack_type;                /* The `DLDeviceType` of its arrays in Python, if any. */

  /* Backend names, best first, ending with null. Vision layers have `order` by default. */
  const char* const* order;
  const char* const* vision_order;

  /* `*memory` is aligned to 64 bytes. `release` waits for any work that uses it. */
  RegardStatus (*allocate)(void* context, int32_t device, uint64_t bytes, void** memory,
                           RegardMessage* why);
  void (*release)(void* context, int32_t device, void* memory);

  /* These two come after the stream's work, and return when they are done. */
  RegardStatus (*upload)(void* context, int32_t device, void* stream, void* to, const void* from,
                         uint64_t bytes, RegardMessage* why);
  RegardStatus (*download)(void* context, int32_t device, void* stream, void* to, const void* from,
                           uint64_t bytes, RegardMessage* why);

  /* Waits for the stream's work. Optional if every run has finished when it returns. */
  RegardStatus (*synchronize)(void* context, int32_t device, void* stream, RegardMessage* why);
} RegardPlatform;

/* Begin its initialiser with REGARD_PLUGIN_HEADER. Every major version begins with `size` and
 * `major`. */
typedef struct RegardPlugin {
  uint64_t size;
  uint32_t major;
  uint32_t dtype_count; /* What the header knew when the plugin was built. */
  uint32_t attn_type_count;
  uint32_t feature_count;

  const char* name;
  const char* version; /* A tuning profile is set aside when this changes. */

  /* Optional. Called before the lists are read, so it may fill them in. If it fails, nothing of
   * the plugin is added. */
  RegardStatus (*start)(RegardMessage* why);

  const RegardBackend* const* backends; /* Each list ends with null, or is null. */
  const RegardPlatform* const* platforms;
} RegardPlugin;

#define REGARD_PLUGIN_HEADER                                                                     \
  .size = sizeof(RegardPlugin), .major = REGARD_PLUGIN_MAJOR, .dtype_count = REGARD_DTYPE_COUNT, \
  .attn_type_count = REGARD_ATTN_TYPE_COUNT, .feature_count = REGARD_FEATURE_COUNT

__attribute__((visibility("default"))) const RegardPlugin* regard_plugin(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif
