#include "attention.h"

#include <math.h>
#include <string.h>

typedef struct {
  int64_t start;
  int64_t length;
} Span;

typedef struct {
  const RegardRequest* request;
  const RegardTensors* tensors;
  uintptr_t shift;
} Call;

static int64_t clamp(int64_t value, int64_t most) {
  if (value < 0) return 0;
  return value < most ? value : most;
}

static void* at(const Call* call, const RegardTensor* tensor, int64_t i, int64_t j, int64_t k) {
  const int32_t dtype = tensor->dtype;
  const int64_t bytes = dtype == REGARD_INT64 ? 8 : dtype == REGARD_FLOAT16 ? 2 : 4;
  const int64_t* strides = tensor->strides;
  const int64_t offset = i * strides[0] + j * strides[1] + k * strides[2];
  return (void*)((uintptr_t)tensor->data + call->shift + offset * bytes);
}

/* On a device an index may hold anything, so each is brought within 0 and `most`. */
static int64_t index_at(const Call* call, const RegardTensor* tensor, int64_t i, int64_t j,
                        int64_t most) {
  int64_t wide = 0;
  int32_t narrow = 0;
  if (tensor->dtype == REGARD_INT64) {
    memcpy(&wide, at(call, tensor, i, j, 0), sizeof(wide));
    return clamp(wide, most);
  }
  memcpy(&narrow, at(call, tensor, i, j, 0), sizeof(narrow));
  return clamp(narrow, most);
}

static Span span_of(const Call* call, const RegardSequences* side, int64_t sequence) {
  if (side->offsets) {
    const int64_t start = index_at(call, side->offsets, sequence, 0, side->tokens);
    const int64_t end = index_at(call, side->offsets, sequence + 1, 0, side->tokens);
    return (Span){start, clamp(end - start, side->tokens)};
  }
  const int64_t start = side->starts ? index_at(call, side->starts, sequence, 0, side->tokens) : 0;
  const int64_t room = side->tokens - start;
  return (Span){start, side->lengths ? index_at(call, side->lengths, sequence, 0, room) : room};
}

/* Rows are contiguous and aligned, since REGARD_FEATURE_UNALIGNED is not declared. */
static double channel(const void* row, int32_t dtype, int64_t index) {
  return dtype == REGARD_FLOAT16 ? (double)((const _Float16*)row)[index]
                                 : ((const float*)row)[index];
}

static const void* key_row(const Call* call, const RegardTensor* cache, int64_t sequence,
                           int64_t key, int64_t head) {
  const RegardTensor* table = call->request->block_table;
  if (!table) return at(call, cache, sequence, key, head);
  const int64_t block = index_at(call, table, sequence, key / cache->shape[1], cache->shape[0] - 1);
  return at(call, cache, block, key % cache->shape[1], head);
}

/* One head of one query, by the online softmax, over the keys from `first` up to `end`. */
static void attend_row(const Call* call, int64_t sequence, int64_t token, int64_t head,
                       int64_t first, int64_t end) {
  const RegardTensors* arrays = call->tensors;
  const int32_t dtype = arrays->q->dtype;
  const int64_t size = arrays->q->shape[3];
  const int64_t kv_head = head / (arrays->q->shape[2] / arrays->k->shape[2]);
  const void* q = at(call, arrays->q, sequence, token, head);
  double sums[kLargestHead] = {0};
  double row_max = -INFINITY;
  double total = 0;
  for (int64_t key = first; key < end; ++key) {
    const void* k = key_row(call, arrays->k, sequence, key, kv_head);
    const void* v = key_row(call, arrays->v, sequence, key, kv_head);
    double score = 0;
    for (int64_t c = 0; c < size; ++c) score += channel(q, dtype, c) * channel(k, dtype, c);
    score *= call->request->scale;
    const double new_max = score > row_max ? score : row_max;
    const double shrink = exp(row_max - new_max);
    const double weight = exp(score - new_max);
    for (int64_t c = 0; c < size; ++c) sums[c] = sums[c] * shrink + weight * channel(v, dtype, c);
    total = total * shrink + weight;
    row_max = new_max;
  }

  void* out = at(call, arrays->out, sequence, token, head);
  for (int64_t c = 0; c < size; ++c) {
    const double value = first < end ? sums[c] / total : 0;
    if (dtype == REGARD_FLOAT16) {
      ((_Float16*)out)[c] = (_Float16)value;
    } else {
      ((float*)out)[c] = (float)value;
    }
  }
  const float lse = (float)(row_max + log(total));
  if (arrays->lse) memcpy(at(call, arrays->lse, sequence, token, head), &lse, sizeof(lse));
}

void attend(const RegardRun* run, uintptr_t shift) {
  const RegardRequest* request = run->request;
  const Call call = {request, run->tensors, shift};
  const int64_t* shape = run->tensors->q->shape;

  /* Rows that belong to no sequence must be written too: they see no key. */
  for (int64_t row = 0; row < shape[0] * shape[1] * shape[2]; ++row) {
    attend_row(&call, row / shape[2] / shape[1], row / shape[2] % shape[1], row % shape[2], 0, 0);
  }
  if (run->tensors->k->shape[0] == 0) return; /* A cache of no blocks. */

  const int64_t left = request->window_left;
  const int64_t right = request->causal ? 0 : request->window_right;
  for (int64_t sequence = 0; sequence < request->batch_size; ++sequence) {
    const Span queries = span_of(&call, request->queries, sequence);
    const Span keys = span_of(&call, request->keys, sequence);
    for (int64_t query = 0; query < queries.length; ++query) {
      const int64_t position = keys.length - queries.length + query;
      const int64_t first = left < 0 ? 0 : clamp(position - left, keys.length);
      const int64_t end = right < 0 ? keys.length : clamp(position + right + 1, keys.length);
      for (int64_t head = 0; head < shape[2]; ++head) {
        attend_row(&call, sequence, queries.start + query, head, keys.start + first,
                   keys.start + end);
      }
    }
  }
}
