// From a row's sums to its result.
#pragma once

#include <cmath>
#include <cstdint>

#include "gpu/attention/work.cuh"
#include "gpu/tile/fragment.cuh"

namespace regard::gpu {

struct RowPlace {
  int sequence;
  int token;
  int head;
  int kv_head;
};

/// Returns the factor that makes a row's sum of values its result. A lane that `reports` also
/// writes the log-sum-exp.
template <Support kSupport>
__device__ float finish_row(const Problem& problem, RowPlace row, RowSum sum, bool reports) {
  float factor = sum.total == 0 ? 0 : __fdividef(1, sum.total);
  const bool has_sinks = kSupport.has(Feature::sink) && problem.sinks;
  if (has_sinks || problem.lse) {
    float max = sum.max * problem.scores.scaling_of<kSupport>(row.kv_head).last;
    const float sink = has_sinks ? problem.sinks.real(problem.sinks.at(row.head)) : -INFINITY;
    if (sink != -INFINITY) {  // One more key, whose value is 0.
      const bool leads = sum.total == 0 || sink > max;
      const float lesser = sum.total == 0 ? 0 : __expf(-fabsf(max - sink));
      sum.total = leads ? sum.total * lesser + 1 : sum.total + lesser;
      factor = __fdividef(leads ? lesser : 1, sum.total);
      max = leads ? sink : max;
    }
    if (reports && problem.lse)
      problem.write_lse(row.sequence, row.token, row.head, max + __logf(sum.total));
  }
  return kSupport.has(Feature::kv_scale) ? factor * problem.v_scale.of_head(row.kv_head) : factor;
}

/// A fragment's rows, ready to be stored.
struct FinishedRows {
  int count;  // The real ones, which may run past the fragment's end.
  RowPlace places[2];
  float factors[2];
};

/// Called by a warp, for the fragment that begins at the item's `first_row` and at `first_channel`.
/// If the keys were split it writes partial results, and otherwise calls `store(FinishedRows)`.
template <Tile kTile, class Softmax, int kChannels, class Store>
__device__ void finish_rows(const Problem& problem, const Work& work, int first_row,
                            int first_channel, const Softmax& softmax,
                            const Fragment<kChannels>& output, Store store) {
  FinishedRows finished{warp_uniform(work.rows) - first_row};
  if (finished.count <= 0) return;
  const int lane = lane_index_here();
  const auto real = [&](int half) { return lane_row(half, lane) < finished.count; };
  const bool reports = lane_column(lane) == 0 && first_channel == 0;
  Row rows[2];
  RowSum sums[2];
  for_each_half([&](int half) {
    rows[half] = work.row<kTile>(problem, first_row + lane_row(half, lane));
    sums[half] = softmax.sum(half);
  });
  if (kTile.packed && warp_uniform(work.cut.splits) > 1) {
    const Partials& partials = problem.partials;
    const int lane_channel = first_channel + lane_column(lane);
    for_each_half([&](int half) {
      if (!real(half)) return;
      const std::int64_t row = work.partial_row<kTile>(problem, rows[half]);
      if (kTile.scheduled && row >= partials.rows) return;
      if (reports) partials.sums[row] = sums[half];
      float* to = partials.out + row * partials.pitch + lane_channel;
#pragma unroll
      for (int column = 0; column < kChannels; column += 8) {
        if (column < partials.pitch - lane_channel)
          *reinterpret_cast<float2*>(to + column) = output.pair(half, column, Softmax::kUnit);
      }
    });
    __syncwarp();
    return;
  }
  for_each_half([&](int half) {
    finished.places[half] = {work.sequence, work.queries.start + rows[half].query, rows[half].head,
                             work.kv_head};
    finished.factors[half] =
        Softmax::kUnit * finish_row<kTile.support>(problem, finished.places[half], sums[half],
                                                   reports && real(half));
  });
  __syncwarp();
  store(finished);
}

/// The lanes that share a row store it, 16 channels at a time. Neighbours trade a word, so that
/// each has eight bytes and the four a whole sector.
template <class Element, int kChannels>
__device__ void store_sectors(std::byte* to, int channels, const Fragment<kChannels>& output,
                              int half, float factor, int lane) {
  const bool odd = lane % 2 != 0;
  const int lane_channel = (odd ? 8 : 0) + (lane & 2) * 2;
  Element* own = reinterpret_cast<Element*>(to) + lane_channel;
#pragma unroll
  for (int channel = 0; channel < kChannels; channel += 16) {
    const std::uint32_t low = output.template packed<Element>(half, channel, factor);
    const std::uint32_t high = output.template packed<Element>(half, channel + 8, factor);
    const std::uint32_t theirs = __shfl_xor_sync(kWholeWarp, odd ? low : high, 1);
    const uint2 four{odd ? theirs : low, odd ? high : theirs};
    if (channel < channels - lane_channel) *reinterpret_cast<uint2*>(own + channel) = four;
  }
}

/// Finishes rows and stores them from their registers. For a tile that takes unaligned rows, `out`
/// may have any dtype and strides.
template <class Element, Tile kTile, class Softmax, int kChannels>
__device__ void write_rows(const Problem& problem, const Work& work, int first_row,
                           int first_channel, const Softmax& softmax,
                           const Fragment<kChannels>& output) {
  const Array& out = problem.out;
  const auto store = [&](const FinishedRows& rows) {
    const int lane = lane_index_here();
    for_each_half([&](int half) {
      if (lane_row(half, 0) >= rows.count) return;
      const auto [sequence, token, head, kv_head] = rows.places[half];
      const int channels =
          lane_row(half, lane) < rows.count ? problem.value_size - first_channel : 0;
      if constexpr (kTile.support.has(Feature::unaligned)) {
        std::byte* to = out.at(sequence, token, head, first_channel + lane_column(lane));
#pragma unroll
        for (int n = 0; n < kChannels / 4; ++n) {
          const int column = n / 2 * 8 + n % 2;
          if (column < channels - lane_column(lane))
            out.store(to + column * out.strides[3], output.at(half, column) * rows.factors[half]);
        }
      } else if constexpr (std::is_same_v<Element, float>) {
        auto* to = reinterpret_cast<float*>(out.at(sequence, token, head)) + first_channel;
#pragma unroll
        for (int column = 0; column < kChannels; column += 8) {
          if (column < channels - lane_column(lane)) {
            *reinterpret_cast<float2*>(to + lane_column(lane) + column) =
                output.pair(half, column, rows.factors[half]);
          }
        }
      } else {
        store_sectors<Element>(out.at(sequence, token, head) + first_channel * sizeof(Element),
                               channels, output, half, rows.factors[half], lane);
      }
    });
  };
  finish_rows<kTile>(problem, work, first_row, first_channel, softmax, output, store);
}

}  // namespace regard::gpu
