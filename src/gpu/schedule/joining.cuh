// Joining the partial results of split sequences.
#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>

#include "gpu/attention/finish.cuh"
#include "gpu/schedule/job.cuh"

namespace regard::gpu {

/// Partial results that a lane loads at once.
inline constexpr int kInFlight = 8;

/// Four channels of one row, over some of its splits.
struct PartialSum {
  float scale_log2;
  RowSum sum{-FLT_MAX, 0};
  float4 out{};

  __device__ float weight(float max) const { return exp2_approx((max - sum.max) * scale_log2); }

  __device__ void raise_to(float max) {
    const float before = sum.max;
    sum.max = max;
    const float shrink = weight(before);
    for (float* own : {&sum.total, &out.x, &out.y, &out.z, &out.w}) *own *= shrink;
  }

  /// Adds the splits `first`, `first + step` and so on.
  __device__ void add(const RowSum* sums, const float* outs, int pitch, int first, int step,
                      int splits) {
#pragma unroll 1
    for (; first < splits; first += kInFlight * step) {
      float2 theirs[kInFlight];
      float4 parts[kInFlight];
      float max = sum.max;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int split = first + i * step;
        const bool real = split < splits;
        theirs[i] = real ? __ldcg(reinterpret_cast<const float2*>(sums + split)) : float2{-FLT_MAX};
        parts[i] = real ? __ldcg(reinterpret_cast<const float4*>(outs + split * pitch)) : float4{};
        max = fmaxf(max, theirs[i].x);
      }
      raise_to(max);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float w = weight(theirs[i].x);
        const auto [a, b, c, d] = parts[i];
        sum.total += w * theirs[i].y;
        out = {out.x + w * a, out.y + w * b, out.z + w * c, out.w + w * d};
      }
    }
  }

  /// Both lanes end with the same bits.
  __device__ void join_lane(int distance) {
    const auto other = [distance](float own) { return __shfl_xor_sync(kWholeWarp, own, distance); };
    raise_to(fmaxf(sum.max, other(sum.max)));
    for (float* own : {&sum.total, &out.x, &out.y, &out.z, &out.w})
      *own = __fadd_rn(*own, other(*own));
  }

  /// `to` is where `channel` lies.
  template <bool kVectorRows>
  __device__ void write(const Problem& problem, std::byte* to, int channel, float factor) const {
    const float values[] = {out.x * factor, out.y * factor, out.z * factor, out.w * factor};
    if (kVectorRows || problem.vector_rows) {
      const auto pair = [&](int i) {
        return problem.out.dtype == DType::float16 ? pack<__half>(values[i], values[i + 1])
                                                   : pack<__nv_bfloat16>(values[i], values[i + 1]);
      };
      *reinterpret_cast<uint2*>(to) = {pair(0), pair(2)};
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (channel + i < problem.value_size)
          problem.out.store(to + i * problem.out.strides[3], values[i]);
      }
    }
  }
};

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
    const auto theirs = [lane](int own) { return from_lane(own, lane); };
    return {theirs(sequence),
            {theirs(queries.start), theirs(queries.length)},
            {theirs(cut.splits), theirs(cut.first_row)}};
  }

  /// 0 if it was not split. Under garbage lengths its entry may never have been written.
  __device__ unsigned tasks(const Problem& problem) const {
    const Partials& partials = problem.partials;
    const std::int64_t rows = std::int64_t{queries.length} * problem.heads;
    const bool sound = cut.splits > 1 && cut.first_row >= 0 && rows <= partials.rows &&
                       cut.first_row + rows * cut.splits <= partials.rows;
    return sound ? static_cast<unsigned>(rows) * slices(partials) : 0;
  }

  /// `wait` returns once the partial results are visible. All that needs none of them comes first.
  template <bool kVectorRows, class Wait>
  __device__ void join(const Problem& problem, unsigned task, Wait wait) const {
    const Partials& partials = problem.partials;
    const int lanes = 1 << lane_bits();
    const int way = lane_index() >> lane_bits();
    const unsigned row = task / slices(partials);
    const int slice = static_cast<int>(task % slices(partials));
    const int channel = 4 * (slice * lanes + (lane_index() & (lanes - 1)));
    const bool real = channel < partials.pitch;
    const int head = static_cast<int>(row % problem.heads);
    const bool scaled = problem.scores.k_scale.per_head || problem.v_scale.per_head;
    const RowPlace place{sequence, queries.start + static_cast<int>(row / problem.heads), head,
                         scaled ? head / problem.group : 0};
    const std::int64_t first = cut.first_row + row * cut.splits;
    const RowSum* sums = partials.sums + first;
    const float* outs = partials.out + first * partials.pitch + channel;
    std::byte* to = problem.out.at(sequence, place.token, head, channel);
    PartialSum sum{problem.scores.scaling_of<kFinishingSupport>(place.kv_head).last_log2};
    compute_now(sums);
    compute_now(outs);
    compute_now(to);
    wait();

    sum.add(sums, outs, partials.pitch, way, kWarpSize >> lane_bits(), real ? cut.splits : 0);
    for (int distance = lanes; distance < kWarpSize; distance *= 2) sum.join_lane(distance);
    if (real && way == 0) {
      sum.write<kVectorRows>(problem, to, channel,
                             finish_row<kFinishingSupport>(problem, place, sum.sum, channel == 0));
    }
    __syncwarp();
  }

  /// A slice is 2 to this power lanes wide.
  __device__ int lane_bits() const {
    return cut.splits <= kInFlight       ? 5
           : cut.splits <= 2 * kInFlight ? 4
           : cut.splits <= 4 * kInFlight ? 3
           : cut.splits <= 8 * kInFlight ? 2
                                         : 1;
  }

  __device__ unsigned slices(const Partials& partials) const {
    return (partials.pitch / 4 + (1 << lane_bits()) - 1) >> lane_bits();
  }
};

/// Deals the tasks of 32 sequences round `warps`, of which this is number `task`. Returns its
/// number for the next 32. `wait` is as for `join`, and the cuts must be visible once `begin`
/// returns.
template <bool kVectorRows, class Begin, class Wait>
__device__ unsigned join_group(const Problem& problem, int first, unsigned task, unsigned warps,
                               Begin begin, Wait wait) {
  const int sequence = min(first + lane_index(), problem.batch.size - 1);
  const Span queries = problem.batch.queries.span(sequence);
  begin();
  const auto own = SplitSequence::read(problem.partials, sequence, queries);
  const unsigned tasks = sequence == first + lane_index() ? own.tasks(problem) : 0;
  const unsigned through = warp_running_sum(tasks);
  const unsigned all = from_lane(through, kWarpSize - 1);
#pragma unroll 1
  for (; task < all; task += warps) {
    const int owner = first_lane(task < through);
    own.of_lane(owner).join<kVectorRows>(problem, task - from_lane(through - tasks, owner), wait);
  }
  return task - all;
}

/// At the end of an attention kernel, which saves a launch.
template <class Wait>
__device__ void join_batch(const Problem& problem, unsigned task, unsigned warps, Wait wait) {
#pragma unroll 1
  for (int first = 0; first < problem.batch.size; first += kWarpSize)
    task = join_group<true>(problem, first, task, warps, [] {}, wait);
}

/// As a kernel of its own, with a row of blocks for each 32 sequences.
///
/// The attention kernel admits it only once all before have finished. So prepared cuts are visible
/// from the start, and a warp finds its task while that kernel still runs.
template <int kWarps>
__global__ void __launch_bounds__(kWarps* kWarpSize) join_kernel(const __grid_constant__ Job job) {
  admit_later_grids();
  const auto wait = [] { wait_for_earlier_grids(); };
  const auto begin = [&] {
    if (job.schedule.summary == nullptr) wait();
  };
  join_group<false>(job, blockIdx.x * kWarpSize, blockIdx.y * kWarps + threadIdx.x / kWarpSize,
                    gridDim.y * kWarps, begin, wait);
  wait();  // The next kernel waits for this one alone, even if it had no task.
}

}  // namespace regard::gpu
