#include "device/combine.cuh"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "device/logits.cuh"
#include "device/runtime.hpp"

namespace regard::device {
namespace {

/// So small, and with no shared memory, that a block fits on an SM beside the attention kernel's.
constexpr int kWarps = 4;
constexpr int kRegisters = 64;

/// Partial results that a lane loads at once.
constexpr int kInFlight = 8;

/// Four channels of one row, over some of its splits.
struct Sum {
  float largest = -FLT_MAX;  // The log-sum-exp that the weights are relative to.
  float total = 0;
  float4 out{};

  __device__ void raise_to(float lse) {
    const float shrink = __expf(largest - lse);
    largest = lse;
    total *= shrink;
    out = {out.x * shrink, out.y * shrink, out.z * shrink, out.w * shrink};
  }

  __device__ void add(float weight, float4 part) {
    total += weight;
    out = {out.x + weight * part.x, out.y + weight * part.y, out.z + weight * part.z,
           out.w + weight * part.w};
  }

  /// Both lanes end with the same bits.
  __device__ void join_lane(int distance) {
    const auto other = [distance](float own) { return __shfl_xor_sync(kWholeWarp, own, distance); };
    raise_to(fmaxf(largest, other(largest)));
    for (float* own : {&total, &out.x, &out.y, &out.z, &out.w}) *own = __fadd_rn(*own, other(*own));
  }
};

/// Sums the splits `first`, `first + step` and so on.
__device__ Sum sum_splits(const float* lses, const float* outs, int pitch, int first, int step,
                          int splits) {
  Sum sum;
#pragma unroll 1
  for (; first < splits; first += kInFlight * step) {
    float lse[kInFlight];
    float4 part[kInFlight];
    float largest = sum.largest;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int split = first + i * step;
      lse[i] = split < splits ? __ldcg(lses + split) : -INFINITY;
      part[i] =
          split < splits ? __ldcg(reinterpret_cast<const float4*>(outs + split * pitch)) : float4{};
      largest = fmaxf(largest, lse[i]);
    }
    sum.raise_to(largest);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum.add(__expf(lse[i] - largest), part[i]);
  }
  return sum;
}

__device__ void write_result(const Combine& params, int sequence, int token, int head, int channel,
                             const Sum& sum) {
  float lse = sum.largest + __logf(sum.total);
  const float factor = add_sink(params.sinks, head, lse) *
                       params.v_scale.of_head(head / params.group) *
                       (sum.total == 0 ? 0 : __fdividef(1, sum.total));
  if (params.lse && channel == 0)
    *reinterpret_cast<float*>(params.lse.at(sequence, token, head)) = lse;
  const float values[] = {sum.out.x * factor, sum.out.y * factor, sum.out.z * factor,
                          sum.out.w * factor};
  std::byte* to = params.out.at(sequence, token, head, channel);
  if (params.vector_rows) {
    const auto pair = [&](int i) {
      return params.out.dtype == DType::float16 ? pack<__half>(values[i], values[i + 1])
                                                : pack<__nv_bfloat16>(values[i], values[i + 1]);
    };
    *reinterpret_cast<uint2*>(to) = {pair(0), pair(2)};
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (channel + i < params.value_size)
      params.out.store(to + i * params.out.strides[3], values[i]);
  }
}

/// A warp takes a slice of one row. The more splits, the narrower the slice and the more lanes
/// share each channel, so the order of the sums depends on the number of splits alone.
__global__ void __maxnreg__(kRegisters) combine_kernel(const __grid_constant__ Combine params) {
  const Partials& partials = params.partials;
  const int sequence = static_cast<int>(blockIdx.x);
  admit_later_grids();
  const Span queries = params.batch.queries.span(sequence);
  wait_for_earlier_grids();
  if (queries.length == 0) return;
  const int2 entry = __ldcg(reinterpret_cast<const int2*>(partials.cuts + sequence));
  const Cut cut{entry.x, entry.y};
  // Under garbage lengths the entry may never have been written.
  const std::int64_t rows = std::int64_t{queries.length} * params.heads;
  if (cut.splits <= 1 || cut.first_row < 0 || rows > partials.rows ||
      cut.first_row + rows * cut.splits > partials.rows) {
    return;
  }

  const int ways = cut.splits <= kInFlight ? 1 : cut.splits <= 8 * kInFlight ? 4 : 16;
  const int lanes = kWarpSize / ways;
  const unsigned slices = ceil_div(partials.pitch, 4 * lanes);
  const int way = lane_index() / lanes;
  for (unsigned task = blockIdx.y * kWarps + threadIdx.x / kWarpSize; task < rows * slices;
       task += gridDim.y * kWarps) {
    const int row = static_cast<int>(task / slices);
    const int channel = 4 * (static_cast<int>(task % slices) * lanes + lane_index() % lanes);
    const bool real = channel < partials.pitch;
    const std::int64_t first = cut.first_row + row * cut.splits;
    Sum sum = sum_splits(partials.lse + first, partials.out + first * partials.pitch + channel,
                         partials.pitch, way, ways, real ? cut.splits : 0);
    for (int distance = lanes; distance < kWarpSize; distance *= 2) sum.join_lane(distance);
    if (real && way == 0) {
      write_result(params, sequence, queries.start + row / params.heads, row % params.heads,
                   channel, sum);
    }
  }
}

}  // namespace

bool load_combine() {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, combine_kernel), "loading the combine kernel");
  return attributes.ptxVersion >= 90;  // Code for earlier GPUs cannot wait for another grid.
}

void launch_combine(const Combine& params, cudaStream_t stream, bool overlap) {
  // A small batch gets a warp for each narrow slice; a large one, about as many as a GPU holds.
  constexpr std::int64_t kFewBlocks = 256;
  constexpr std::int64_t kManyBlocks = 1024;
  const std::int64_t sequences = params.batch.size;
  const std::int64_t values =
      std::int64_t{params.batch.mean_queries()} * params.heads * params.partials.pitch;
  const std::int64_t narrow = values / (kWarps * 32);
  const std::int64_t wide = values / (kWarps * 256);
  const std::int64_t each =
      std::max(std::min(narrow, kFewBlocks / sequences),
               std::min(wide, std::max(kManyBlocks / sequences, std::int64_t{4})));
  launch_kernel(reinterpret_cast<const void*>(combine_kernel), params,
                {grid_size(sequences, each), kWarps * kWarpSize, 0, stream, overlap},
                "launching the combine kernel");
}

}  // namespace regard::device
