// The results of rows over runs of their keys, before they are joined.
#pragma once

#include <cstdint>

namespace regard::gpu {

/// A row's sum of weights, where a score of `max` weighs 1. The two stay apart, since their
/// log-sum-exp would lose the sum beside a large score, such as a mask's lowest float.
struct alignas(8) RowSum {
  float max;
  float total;
};

/// How one sequence's keys were cut.
struct alignas(8) Cut {
  int splits;     // 1: they were not, and its results are final.
  int first_row;  // Of its partial results, which lie as [query, head, split].

  /// For a run of keys that several sequences share. Its queries are `Sharer`s.
  __device__ static Cut shared_run() { return {2, -1}; }
  __device__ bool shared() const { return first_row < 0; }

  __device__ std::int64_t row(int query, int head, int heads) const {
    return first_row + (std::int64_t{query} * heads + head) * splits;
  }
};

/// One query of a shared run.
struct alignas(16) Sharer {
  int sequence;
  int token;
  Cut cut;  // `first_row` is this query's, for the run's first split.
};

struct Partials {
  Cut* cuts;  // For each sequence that has queries. Null if the plan never splits.
  RowSum* sums;
  float* out;  // The values, summed with those weights.
  int rows;
  int pitch;  // Rows are whole vectors of four.
  Sharer* sharers;
};

}  // namespace regard::gpu
