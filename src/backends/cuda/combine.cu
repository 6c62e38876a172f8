#include <cfloat>
#include <cmath>

#include "backends/cuda/epilogue.cuh"
#include "backends/cuda/passes.cuh"
#include "device/runtime.hpp"

namespace regard::cuda {
namespace {

constexpr int kMostWarps = 16;
constexpr int kChannels = 4 * kWarpSize;  // That a warp holds at once.

template <class Operation>
__device__ float across_warp(float value, Operation operation) {
  for (int step = kWarpSize / 2; step > 0; step /= 2)
    value = operation(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
}

/// A block takes one row at a time. Its warps share out the runs, and their sums join in a fixed
/// order.
__global__ void combine_kernel(const __grid_constant__ Params params) {
  __shared__ float4 sums[kMostWarps][kWarpSize];
  const int lane = lane_index();
  const int warp = static_cast<int>(threadIdx.x) / kWarpSize;
  const int warps = static_cast<int>(blockDim.x) / kWarpSize;
  const int sequence = static_cast<int>(blockIdx.x);
  const Span queries = params.batch.queries.span(sequence);
  const int splits = params.splits(queries, params.batch.keys.span(sequence));
  if (splits == 1) return;
  const int pitch = partial_pitch(params.value_size);

  for (std::int64_t row = blockIdx.y; row < std::int64_t{queries.length} * params.heads;
       row += gridDim.y) {
    const int token = queries.start + static_cast<int>(row / params.heads);
    const int head = static_cast<int>(row % params.heads);
    const std::int64_t first = first_partial(params, sequence, token, head);
    const float* lses = params.partials.lse + first;
    float largest = -FLT_MAX;
    for (int split = lane; split < splits; split += kWarpSize)
      largest = fmaxf(largest, lses[split]);
    largest = across_warp(largest, [](float a, float b) { return fmaxf(a, b); });
    float total = 0;
    for (int split = lane; split < splits; split += kWarpSize)
      total += __expf(lses[split] - largest);
    total = across_warp(total, [](float a, float b) { return a + b; });
    const float factor =
        finish_row(params, sequence, token, head, largest + __logf(total), threadIdx.x == 0) *
        (total == 0 ? 0 : 1 / total);

    for (int base = 0; base < pitch; base += kChannels) {
      float4 sum{};
      if (const int channel = base + 4 * lane; channel < pitch) {
#pragma unroll 4
        for (int split = warp; split < splits; split += warps) {
          const float weight = __expf(lses[split] - largest);
          const auto part = *reinterpret_cast<const float4*>(params.partials.out +
                                                             (first + split) * pitch + channel);
          sum = {sum.x + weight * part.x, sum.y + weight * part.y, sum.z + weight * part.z,
                 sum.w + weight * part.w};
        }
      }
      sums[warp][lane] = sum;
      __syncthreads();
      for (int i = static_cast<int>(threadIdx.x); i < min(params.value_size - base, kChannels);
           i += blockDim.x) {
        float value = 0;
        for (int other = 0; other < warps; ++other)
          value += reinterpret_cast<const float*>(sums[other])[i];
        params.out.store(params.out.at(sequence, token, head, base + i), value * factor);
      }
      __syncthreads();
    }
  }
}

}  // namespace

void launch_combine(const Params& params, cudaStream_t stream) {
  constexpr int kSplitsPerWarp = 8;
  const int warps = std::min(ceil_div(params.splitting.most, kSplitsPerWarp), kMostWarps);
  const std::int64_t rows = std::int64_t{params.mean_queries()} * params.heads;
  combine_kernel<<<device::grid_size(params.batch.size, rows), warps * kWarpSize, 0, stream>>>(
      params);
  device::check_cuda(cudaGetLastError(), "launching the combine kernel");
}

}  // namespace regard::cuda
