// Partial results over runs of a sequence's keys, and the kernel that joins them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "gpu/attention/array.cuh"
#include "gpu/attention/sequences.cuh"
#include "gpu/host/workspace.hpp"

namespace regard::gpu {

/// How one sequence's keys were cut.
struct alignas(8) Cut {
  int splits;     // 1: they were not, and its results are final.
  int first_row;  // Of its partial results, which lie as [query, head, split].

  __device__ std::int64_t row(int query, int head, int heads) const {
    return first_row + (std::int64_t{query} * heads + head) * splits;
  }
};

/// Normalised outputs and their log-sum-exps in float32, without sinks or `v_scale`.
struct Partials {
  Cut* cuts;  // For each sequence that has queries. Null if the plan never splits.
  float* lse;
  float* out;
  int rows;
  int pitch;  // Rows are whole vectors of four.

  static Partials in(Workspace& workspace, int sequences, int rows, int value_size) {
    if (rows == 0) return {};
    const int pitch = ceil_div(value_size, 4) * 4;
    return {workspace.take<Cut>(sequences), workspace.take<float>(rows),
            workspace.take<float>(std::int64_t{rows} * pitch), rows, pitch};
  }

  /// Writes one of a lane's two rows of an accumulator that begins at `first_channel`.
  template <int kCount>
  __device__ void write(std::int64_t row, const float (&output)[kCount], int half, float factor,
                        int first_channel, bool real = true) const {
    const int lane_channel = first_channel + 2 * (lane_index() % 4);
    const int room = real ? pitch - lane_channel : 0;
    float* to = out + row * pitch + lane_channel;
#pragma unroll
    for (int first = 0; first < kCount; first += 4) {
      const int i = first + 2 * half;
      const float2 pair{output[i] * factor, output[i + 1] * factor};
      if (column(first) < room) *reinterpret_cast<float2*>(to + column(first)) = pair;
    }
  }
};

struct Combine {
  Partials partials;
  BatchSpans batch;
  Array out;
  Array lse;
  Array sinks;
  Scale v_scale;
  int heads;
  int group;  // Heads for each KV head.
  int value_size;
  bool vector_rows;  // `out` is 16-bit, and its rows are whole aligned vectors.
};

/// Loads the kernel on the current device. True if it may be launched with `overlap`.
bool load_combine();

/// Follows the kernel that wrote the partial results.
void launch_combine(const Combine& params, cudaStream_t stream, bool overlap);

}  // namespace regard::gpu
