// From a strip's sums to its results.
#pragma once

#include <cstdint>

#include "backends/cuda/params.cuh"
#include "gpu/attention/logits.cuh"

namespace regard::cuda {

/// Normalises a strip's output in place or, if the keys were split, writes it as a partial result.
template <class Softmax, int kCount>
__device__ void finish_strip(float (&output)[kCount], const Softmax& softmax, const Params& params,
                             const Work& work, int strip_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = softmax.total(half);
    float lse = softmax.log_sum_exp(half, total);
    const Row row = work.row(params, strip_row + lane_index() / 4 + 8 * half);
    if (!row.real) continue;
    const int token = work.queries.start + row.query;
    const bool reports = lane_index() % 4 == 0 && work.first_channel == 0;
    float factor = total == 0 ? 0 : __fdividef(1, total);
    if (work.cut.splits > 1) {
      const std::int64_t partial = work.cut.row(row.query, row.head, params.heads) + work.split;
      if (reports) params.partials.lse[partial] = lse;
      params.partials.write(partial, output, half, factor, work.first_channel);
      continue;
    }
    factor *= gpu::add_sink(params.sinks, row.head, lse) * params.v_scale.of_head(work.kv_head);
    if (reports && params.lse)
      *reinterpret_cast<float*>(params.lse.at(work.sequence, token, row.head)) = lse;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / 2 % 2 == half) output[i] *= factor;
    }
  }
}

}  // namespace regard::cuda
