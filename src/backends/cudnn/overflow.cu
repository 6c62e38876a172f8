#include <algorithm>
#include <functional>

#include "backends/cudnn/slots.cuh"
#include "gpu/host/runtime.hpp"

namespace regard::cudnn {
namespace {

using gpu::kWarpSize;

constexpr int kLaneChannels = 8;  // The largest head has 256.
constexpr int kWarps = kBlockThreads / kWarpSize;

/// A warp takes one head of one query through its keys.
__device__ void attend(const Overflow& job, int sequence, int query, int head) {
  const gpu::Span queries = job.slots.queries.span(sequence);
  const gpu::Span keys = job.slots.keys.span(sequence);
  const gpu::KeyRange seen =
      job.slots.band.seen_by(keys.length - queries.length + query, keys.length);
  const int first = gpu::lane_index() * kLaneChannels;
  const bool owns = gpu::lane_index() < job.results.chunks;
  const auto channel = [&](const gpu::Array& array, int token, int of_head, int n) {
    return owns ? array.real(array.at(sequence, token, of_head, first + n)) : 0;
  };

  float largest = -INFINITY;
  double sum = 0;
  double mixed[kLaneChannels] = {};
  for (int key = keys.start + seen.begin; key < keys.start + seen.end; ++key) {
    float product = 0;
    for (int n = 0; n < kLaneChannels; ++n) {
      product +=
          channel(job.q, queries.start + query, head, n) * channel(job.k, key, head / job.group, n);
    }
    const float score = __fmul_rn(job.scale, gpu::warp_reduce(product, std::plus<float>()));
    const float kept = expf(fminf(largest - score, 0));
    largest = fmaxf(largest, score);
    const float weight = expf(score - largest);
    sum = sum * kept + weight;
    for (int n = 0; n < kLaneChannels; ++n)
      mixed[n] = mixed[n] * kept + weight * channel(job.v, key, head / job.group, n);
  }
  if (!owns || seen.end <= seen.begin) return;  // A row that sees no key has been cleared.

  const auto& [out, lse, heads, chunks] = job.results;
  const int token = queries.start + query;
  for (int n = 0; n < kLaneChannels; ++n)
    out.store(out.at(sequence, token, head, first + n), static_cast<float>(mixed[n] / sum));
  if (lse && first == 0)
    lse.store(lse.at(sequence, token, head), largest + logf(static_cast<float>(sum)));
}

/// A column of blocks for each sequence.
__global__ void __launch_bounds__(kBlockThreads) overflow(const Overflow job) {
  const auto sequence = static_cast<int>(blockIdx.x);
  if (!job.slots.overflows(sequence)) return;
  const int heads = job.results.heads;
  const std::int64_t rows = std::int64_t{job.slots.queries.span(sequence).length} * heads;
  for (std::int64_t row = blockIdx.y * kWarps + threadIdx.x / kWarpSize; row < rows;
       row += gridDim.y * kWarps) {
    attend(job, sequence, static_cast<int>(row / heads), static_cast<int>(row % heads));
  }
}

}  // namespace

void launch_overflow(const Overflow& job, int cores, cudaStream_t stream) {
  const dim3 grid(job.slots.sequences, std::max(4 * cores / job.slots.sequences, 1));
  overflow<<<grid, kBlockThreads, 0, stream>>>(job);
  gpu::check_cuda(cudaGetLastError(), "launching the kernel for sequences beyond their bounds");
}

}  // namespace regard::cudnn
