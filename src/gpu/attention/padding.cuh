// The output rows that no sequence owns.
#pragma once

#include <cmath>
#include <cstdint>

#include "gpu/attention/problem.cuh"

namespace regard::gpu {

/// Gives padding rows zeros and -inf. `warp` of `warps` counts over the whole grid. With
/// `kVectors`, rows are 16-bit and whole aligned vectors.
template <bool kVectors = true>
__device__ void write_padding(const Problem& problem, int warp, int warps) {
  const BatchSpans& batch = problem.batch;
  const Array& out = problem.out;
  const auto clear = [&](int sequence, int token) {
    constexpr int kStep = kVectors ? 8 : 1;
    // Eight lanes share a head, so that a warp writes whole sectors whatever the head size.
    for (int head = lane_index() / 8; head < problem.heads; head += kWarpSize / 8) {
      for (int channel = lane_index() % 8 * kStep; channel < problem.value_size;
           channel += 8 * kStep) {
        if constexpr (kVectors) {
          *reinterpret_cast<uint4*>(out.at(sequence, token, head, channel)) = {};
        } else {
          out.store(out.at(sequence, token, head, channel), 0);
        }
      }
      if (problem.lse && lane_index() % 8 == 0) problem.write_lse(sequence, token, head, -INFINITY);
    }
  };
  const Sequences& queries = batch.queries;
  if (queries.offsets.data != nullptr) {
    const int used = batch.size == 0 ? 0 : queries.offsets.clamped(batch.size, queries.tokens);
    for (int token = used + warp; token < queries.tokens; token += warps) clear(0, token);
  } else if (queries.starts.data != nullptr || queries.lengths.data != nullptr) {
    // Runs of tokens, so that one read of a sequence's span serves many rows.
    constexpr int kRun = 8;
    const int runs = ceil_div(queries.tokens, kRun);
    for (std::int64_t run = warp; run < std::int64_t{batch.size} * runs; run += warps) {
      const int sequence = static_cast<int>(run / runs);
      const int first = static_cast<int>(run % runs) * kRun;
      const Span span = queries.span(sequence);
      for (int token = first; token < min(first + kRun, queries.tokens); ++token) {
        if (token < span.start || token >= span.start + span.length) clear(sequence, token);
      }
    }
  }
  __syncwarp();
}

}  // namespace regard::gpu
