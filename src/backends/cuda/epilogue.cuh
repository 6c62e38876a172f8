// From a strip's sums to its results.
#pragma once

#include <cmath>
#include <cstdint>

#include "backends/cuda/params.cuh"

namespace regard::cuda {

/// Adds a row's sink to its log-sum-exp, writes that if `reports`, and returns what the row's
/// normalised output is still to be multiplied by.
__device__ inline float finish_row(const Params& params, int sequence, int token, int head,
                                   float lse, bool reports) {
  float factor = params.v_scale.of_head(head / params.group);
  if (params.sinks) {
    const float sink = params.sinks.real(params.sinks.at(head));
    if (sink != -INFINITY) {
      factor /= 1 + __expf(sink - lse);
      lse = (lse < sink ? sink : lse) + __logf(1 + __expf(-fabsf(lse - sink)));
    }
  }
  if (reports && params.lse) *reinterpret_cast<float*>(params.lse.at(sequence, token, head)) = lse;
  return factor;
}

/// Where a row's first run of keys leaves its partial result.
__device__ inline std::int64_t first_partial(const Params& params, int sequence, int token,
                                             int head) {
  return (params.flat_token(sequence, token) * params.heads + head) * params.splitting.most;
}

/// Normalises a strip's output in place. If the keys were split, also writes it as a partial
/// result.
template <class Softmax, int kCount>
__device__ void finish_strip(float (&output)[kCount], const Softmax& softmax, const Params& params,
                             const Work& work, int strip_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = softmax.total(half);
    const float lse = softmax.log_sum_exp(half, total);
    const Row row = work.row(params, strip_row + lane_index() / 4 + 8 * half);
    if (!row.real) continue;
    const int token = work.queries.start + row.query;
    const bool reports = lane_index() % 4 == 0 && work.first_channel == 0;
    float factor = total == 0 ? 0 : __fdividef(1, total);
    if (work.splits == 1)
      factor *= finish_row(params, work.sequence, token, row.head, lse, reports);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / 2 % 2 == half) output[i] *= factor;
    }
    if (work.splits == 1) continue;

    const std::int64_t partial = first_partial(params, work.sequence, token, row.head) + work.split;
    if (reports) params.partials.lse[partial] = lse;
    const int lane_channel = work.first_channel + 2 * (lane_index() % 4);
    float* to = params.partials.out + partial * partial_pitch(params.value_size) + lane_channel;
#pragma unroll
    for (int i = 2 * half; i < kCount; i += 4) {
      if (lane_channel + device::column(i) < params.value_size) {
        *reinterpret_cast<float2*>(to + device::column(i)) = {output[i], output[i + 1]};
      }
    }
  }
}

}  // namespace regard::cuda
