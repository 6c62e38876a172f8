// Joining the partial results of a split sequence. `Params` has the fields of `Combine`.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "gpu/attention/logits.cuh"
#include "gpu/schedule/combine.cuh"

namespace regard::gpu {

/// Partial results that a lane loads at once.
inline constexpr int kInFlight = 8;

/// Four channels of one row, over some of its splits.
struct PartialSum {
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
__device__ inline PartialSum sum_splits(const float* lses, const float* outs, int pitch, int first,
                                        int step, int splits) {
  PartialSum sum;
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

/// Writes the four channels from `channel` on, which lie at `to`.
template <class Params>
__device__ void write_joined(const Params& params, std::byte* to, int channel, float4 sum,
                             float factor) {
  const float values[] = {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
  if (params.vector_rows) {
    const auto pair = [&](int i) {
      return params.out.dtype == DType::float16 ? pack<__half>(values[i], values[i + 1])
                                                : pack<__nv_bfloat16>(values[i], values[i + 1]);
    };
    *reinterpret_cast<uint2*>(to) = {pair(0), pair(2)};
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (channel + i < params.value_size)
        params.out.store(to + i * params.out.strides[3], values[i]);
    }
  }
}

/// A warp's task is a slice of one row. The more splits, the narrower the slice and the more lanes
/// share each channel, so the order of the sums depends on the number of splits alone.
struct SplitSequence {
  int sequence;
  Span queries;
  Cut cut;

  __device__ static SplitSequence read(const Partials& partials, int sequence, Span queries) {
    const int2 entry = __ldcg(reinterpret_cast<const int2*>(partials.cuts + sequence));
    return {sequence, queries, {entry.x, entry.y}};
  }

  __device__ SplitSequence of_lane(int lane) const {
    const auto theirs = [lane](int own) { return __shfl_sync(kWholeWarp, own, lane); };
    return {theirs(sequence),
            {theirs(queries.start), theirs(queries.length)},
            {theirs(cut.splits), theirs(cut.first_row)}};
  }

  /// 0 if it was not split. Under garbage lengths its entry may never have been written.
  template <class Params>
  __device__ unsigned tasks(const Params& params) const {
    const Partials& partials = params.partials;
    const std::int64_t rows = std::int64_t{queries.length} * params.heads;
    const bool sound = cut.splits > 1 && cut.first_row >= 0 && rows <= partials.rows &&
                       cut.first_row + rows * cut.splits <= partials.rows;
    return sound ? static_cast<unsigned>(rows) * slices(partials) : 0;
  }

  /// `wait` returns once the partial results are visible. All that needs none of them comes first.
  template <class Params, class Wait>
  __device__ void join(const Params& params, unsigned task, Wait wait) const {
    const Partials& partials = params.partials;
    const int lanes = 1 << lane_bits();
    const int way = lane_index() >> lane_bits();
    const unsigned row = task / slices(partials);
    const int slice = static_cast<int>(task % slices(partials));
    const int channel = 4 * (slice * lanes + (lane_index() & (lanes - 1)));
    const bool real = channel < partials.pitch;
    const int token = queries.start + static_cast<int>(row / params.heads);
    const int head = static_cast<int>(row % params.heads);
    const std::int64_t first = cut.first_row + row * cut.splits;
    const float* lses = partials.lse + first;
    const float* outs = partials.out + first * partials.pitch + channel;
    std::byte* to = params.out.at(sequence, token, head, channel);
    float factor = params.v_scale.per_head ? params.v_scale.of_head(head / params.group)
                                           : params.v_scale.value;
    asm volatile("" : "+l"(lses), "+l"(outs), "+l"(to));
    wait();

    PartialSum sum = sum_splits(lses, outs, partials.pitch, way, kWarpSize >> lane_bits(),
                                real ? cut.splits : 0);
    for (int distance = lanes; distance < kWarpSize; distance *= 2) sum.join_lane(distance);
    if (real && way == 0) {
      factor *= sum.total == 0 ? 0 : __fdividef(1, sum.total);
      if (params.sinks || params.lse) {
        float lse = sum.largest + __logf(sum.total);
        factor *= add_sink(params.sinks, head, lse);
        if (params.lse && channel == 0)
          *reinterpret_cast<float*>(params.lse.at(sequence, token, head)) = lse;
      }
      write_joined(params, to, channel, sum.out, factor);
    }
    __syncwarp();
  }

  /// A slice is 2 to this power lanes wide.
  __device__ int lane_bits() const {
    return cut.splits <= kInFlight       ? 5
           : cut.splits <= 4 * kInFlight ? 3
           : cut.splits <= 8 * kInFlight ? 2
                                         : 1;
  }

  __device__ unsigned slices(const Partials& partials) const {
    return (partials.pitch / 4 + (1 << lane_bits()) - 1) >> lane_bits();
  }
};

}  // namespace regard::gpu
