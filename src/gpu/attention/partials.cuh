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

  __device__ std::int64_t row(int query, int head, int heads) const {
    return first_row + (std::int64_t{query} * heads + head) * splits;
  }
};

struct Partials {
  Cut* cuts;  // For each sequence that has queries. Null if the plan never splits.
  RowSum* sums;
  float* out;  // The values, summed with those weights.
  int rows;
  int pitch;  // Rows are whole vectors of four.
};

}  // namespace regard::gpu
