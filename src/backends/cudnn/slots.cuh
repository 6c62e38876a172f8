// The part of each sequence that cuDNN is given. The rest of the output is written here.
#pragma once

#include <cmath>
#include <cstdint>

#include "backends/cudnn/graph.hpp"
#include "gpu/attention/array.cuh"
#include "gpu/attention/mask.cuh"
#include "gpu/attention/sequences.cuh"

namespace regard::cudnn {

inline constexpr int kBlockThreads = 128;

/// A sequence without the leading queries that see no key, for which cuDNN gives NaN, and without
/// the leading keys that no query sees, which may hold NaN. The last query stays with the last key.
struct Slot {
  gpu::Span queries;
  gpu::Span keys;
  int skipped_queries;
  int skipped_keys;
};

struct Slots {
  gpu::Sequences queries;
  gpu::Sequences keys;
  gpu::BandMask band;
  int sequences;
  int max_queries;  // What the graph and the mask have room for.
  int max_keys;
  bool may_overflow;  // The room rests on the caller's bounds, which nothing has checked.

  /// Such a sequence has an empty slot, and is left to `launch_overflow`.
  __device__ bool overflows(int sequence) const {
    return may_overflow &&
           (queries.span(sequence).length > max_queries || keys.span(sequence).length > max_keys);
  }

  __device__ Slot operator[](int sequence) const {
    const gpu::Span all_queries = queries.span(sequence);
    const gpu::Span all_keys = keys.span(sequence);
    const int query_count = min(all_queries.length, max_queries);
    const int key_count = min(all_keys.length, max_keys);
    if (query_count == 0 || key_count == 0 || overflows(sequence)) {
      return {{all_queries.start, 0}, {all_keys.start, 0}, 0, 0};
    }
    const int first_position = key_count - query_count;
    const int blind = max(-first_position - band.right, 0);
    const int unseen = band.seen_by(first_position, key_count).begin;
    return {{all_queries.start + blind, query_count - blind},
            {all_keys.start + unseen, key_count - unseen},
            blind,
            unseen};
  }
};

struct Results {
  static constexpr int kChunkChannels = 8;  // 16 bytes.

  gpu::Array out;
  gpu::Array lse;
  int heads;
  int chunks;  // In one head's row.

  /// Gives a chunk of a row the result for a query that sees no key.
  __device__ void clear(int sequence, std::int64_t token, int head, int chunk) const {
    reinterpret_cast<uint4*>(out.at(sequence, token, head))[chunk] = {};
    if (lse && chunk == 0) *reinterpret_cast<float*>(lse.at(sequence, token, head)) = -INFINITY;
  }
};

/// Where a slot begins in an array, in elements.
struct Placement {
  std::int64_t sequence_stride;
  std::int64_t token_stride;
};

struct Preparation {
  Slots slots;
  Results results;
  SlotArrays arrays;
  std::array<Placement, kOperands> placements;
  int slot_count;
};

/// Fills the slot arrays, and clears every output row that lies in no slot.
void launch_prepare(const Preparation& preparation, int cores, cudaStream_t stream);

struct Overflow {
  Slots slots;
  gpu::Array q;
  gpu::Array k;
  gpu::Array v;
  Results results;
  int group;  // Query heads for each KV head.
  float scale;
};

/// After cuDNN: computes, slowly, each sequence that is longer than its caller's bound.
void launch_overflow(const Overflow& job, int cores, cudaStream_t stream);

/// The caller's mask, and its copy for cuDNN. An axis of the copy with one entry is broadcast.
struct Masking {
  gpu::Array mask;
  gpu::Array bias;
  /// For each row of the bias, what was taken from all its terms: mostly 0, and -inf if it hides
  /// every key.
  float* shifts;
  int sequences;
  int heads;
  int queries;
  int keys;

  __host__ __device__ std::int64_t rows() const {
    return std::int64_t{sequences} * heads * queries;
  }

  __device__ float shift_of(int sequence, int head, int query) const {
    const std::int64_t plane = std::int64_t{sequence % sequences} * heads + head % heads;
    return shifts[plane * queries + query % queries];
  }
};

void launch_write_bias(const Slots& slots, const Masking& masking, cudaStream_t stream);

struct QueryCopy {
  gpu::Array from;
  gpu::Array to;
  int heads;
  int chunks;  // As in `Results`.
};

/// After the bias is written: copies each slot's queries, with zeros for the rows whose scores
/// their shift would have absorbed.
void launch_copy_queries(const Slots& slots, const Masking& masking, const QueryCopy& copy,
                         cudaStream_t stream);

/// After cuDNN: clears the rows whose keys were all masked, and adds the others' shifts to `lse`.
void launch_finish_masked_rows(const Slots& slots, const Masking& masking, const Results& results,
                               cudaStream_t stream);

}  // namespace regard::cudnn
