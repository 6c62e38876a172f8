// What the kernels are launched with, and the item that a block is working on.
#pragma once

#include <cstddef>

#include "backends/cuda/tiles.hpp"
#include "gpu/attention/array.cuh"
#include "gpu/attention/divisor.cuh"
#include "gpu/attention/mask.cuh"
#include "gpu/attention/pages.cuh"
#include "gpu/attention/sequences.cuh"
#include "gpu/host/tickets.hpp"
#include "gpu/schedule/combine.cuh"
#include "gpu/schedule/key_lists.cuh"

namespace regard::cuda {

using gpu::Array;
using gpu::ceil_div;
using gpu::from_lane;
using gpu::KeyPlace;
using gpu::KeyRange;
using gpu::kWarpSize;
using gpu::lane_index;
using gpu::SharedAddress;
using gpu::Span;

/// The options that change scores one by one.
struct ScoreOptions {
  bool any;  // If so, scores reach the softmax already scaled, in base 2.
  float scale;
  float softcap;
  gpu::Scale k_scale;
  Array alibi_slopes;
  Array mask;
  int mask_queries;
  int mask_keys;
};

struct Params {
  Array q;
  Array k;
  Array v;
  Array out;
  Array lse;
  gpu::BatchSpans batch;
  gpu::Pages pages;
  gpu::Visibility visibility;
  ScoreOptions options;
  Array sinks;
  gpu::Scale v_scale;
  gpu::KeyLists lists;
  gpu::Partials partials;
  Splitting splitting;
  gpu::TicketCounter* counter;
  int heads;
  int kv_heads;
  int group;  // Heads for each KV head.
  gpu::Divisor rows_per_token;
  int head_size;
  int value_size;
  int value_slices;
  float scale_log2;

  /// Into how many runs a sequence's keys are cut.
  __device__ int splits(Span queries, Span keys) const {
    if (splitting.most == 1) return 1;
    const KeyRange seen =
        visibility.band.seen_by_any(keys.length - queries.length, keys.length - 1, keys.length);
    const int count =
        lists.keys != nullptr ? min(lists.length, keys.length) : seen.end - seen.begin;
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
  gpu::Cut cut;
  int first_row;
  Span queries;
  Span keys;
  KeyRange columns;  // Key positions; with `indices`, places in `key_list`.
  const int* key_list;
  const std::byte* table_row;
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
