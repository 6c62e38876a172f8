// What the kernels are launched with, and the item that a block is working on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/tiles.hpp"
#include "device/array.cuh"
#include "device/divisor.cuh"
#include "device/mask.cuh"
#include "device/sequences.cuh"
#include "device/tickets.hpp"

namespace regard::cuda {

using device::Array;
using device::ceil_div;
using device::KeyRange;
using device::kWarpSize;
using device::kWholeWarp;
using device::lane_index;
using device::SharedAddress;
using device::Span;

struct Pages {
  Array table;  // Absent if the keys are not paged.
  device::Divisor block_size;
  std::uint32_t blocks;  // Keys that are not paged count as one block.
};

/// The options that change scores one by one.
struct ScoreOptions {
  bool any;  // If so, scores reach the softmax already scaled, in base 2.
  float scale;
  float softcap;
  device::Scale k_scale;
  Array alibi_slopes;
  Array mask;
  int mask_queries;
  int mask_keys;
  Array prefix_ranges;
  int prefix_count;
};

/// Results over runs of keys, `[query rows, splits]` and then `[value_size]`, in float32.
struct Partials {
  float* out;
  float* lse;
};

/// A partial result's rows are whole vectors of four.
constexpr int partial_pitch(int value_size) { return ceil_div(value_size, 4) * 4; }

struct Params {
  Array q;
  Array k;
  Array v;
  Array out;
  Array lse;
  device::BatchSpans batch;
  Pages pages;
  device::BandMask band;
  ScoreOptions options;
  Array sinks;
  device::Scale v_scale;
  /// With `indices`: for each query token, the keys that it sees, in order, then -1s.
  const int* key_lists;
  int list_length;
  Partials partials;
  Splitting splitting;
  device::TicketCounter* counter;
  int heads;
  int kv_heads;
  int group;  // Heads for each KV head.
  device::Divisor rows_per_token;
  int head_size;
  int value_size;
  int value_slices;
  bool dense_queries;
  float scale_log2;

  /// Of a batch that is not empty.
  int mean_queries() const {
    return dense_queries ? batch.queries.tokens : ceil_div(batch.queries.tokens, batch.size);
  }

  /// Counts query tokens over the whole of q.
  __device__ std::int64_t flat_token(int sequence, int token) const {
    return dense_queries ? std::int64_t{sequence} * batch.queries.tokens + token : token;
  }

  /// Into how many runs a sequence's keys are cut.
  __device__ int splits(Span queries, Span keys) const {
    if (splitting.most == 1) return 1;
    const KeyRange seen =
        band.seen_by_any(keys.length - queries.length, keys.length - 1, keys.length);
    const int count = key_lists != nullptr ? min(list_length, keys.length) : seen.end - seen.begin;
    return min(max(count / splitting.least_keys, 1), splitting.most);
  }
};

/// One row of a tile.
struct Row {
  bool real;
  int query;  // Within its sequence.
  int head;
};

struct Work {
  bool real;  // False ends the kernel.
  int sequence;
  int kv_head;
  int first_channel;  // Of the values.
  int split;
  int splits;
  int first_row;
  Span queries;
  Span keys;
  KeyRange columns;  // Key positions; with `indices`, places in `key_list`.
  const int* key_list;
  const std::byte* table_row;  // Null if the keys are not paged.
  /// Where token 0 of block 0 has this head's keys, and this slice of its values.
  const std::byte* k;
  const std::byte* v;

  __device__ Row row(const Params& params, int index) const {
    const int query = params.rows_per_token.divide(first_row + index);
    const int member = first_row + index - query * params.rows_per_token.value;
    return {query < queries.length && member < params.group, query,
            kv_head * params.group + member};
  }

  __device__ int position(int query) const { return keys.length - queries.length + query; }
};

}  // namespace regard::cuda
