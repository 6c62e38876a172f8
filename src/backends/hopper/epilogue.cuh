// Writing a warp's finished rows.
#pragma once

#include <cstdint>

#include "backends/hopper/params.cuh"
#include "device/logits.cuh"

namespace regard::hopper {

/// Normalises a warp's 16 rows and sends them out through its staging tile.
template <class Element, TileShape kShape, class Softmax>
__device__ void write_plain_rows(const Params& params, const Work& work, int warp,
                                 SharedAddress staging, const Softmax& softmax,
                                 const float (&output)[kShape.head_size / 2]) {
  const int lane = device::lane_index();
  const RowBox box{kRowsPerWarp, work.rows - warp * kRowsPerWarp, work.token + warp * kRowsPerWarp,
                   work.head, work.sequence};
  if (box.count <= 0) return;

  float inverse[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = softmax.total(half);
    inverse[half] = total == 0 ? 0 : __fdividef(1, total);
    const int row = lane / 4 + 8 * half;
    if (params.lse && lane % 4 == 0 && row < box.count) {
      *reinterpret_cast<float*>(params.lse.at(box.sequence, box.token + row, box.head)) =
          softmax.log_sum_exp(half, total);
    }
  }
  const auto pair = [&](int i) {
    return device::pack<Element>(output[2 * i] * inverse[i % 2],
                                 output[2 * i + 1] * inverse[i % 2]);
  };

  if (device::elect_one()) device::tma_store_wait_read();  // The tile before this one.
  __syncwarp();
  const SharedAddress lane_row =
      staging + (lane % 16 * kShape.staging_pitch() + lane / 16 * 8) * kElementBytes;
#pragma unroll
  for (int channel = 0; channel < kShape.head_size; channel += 16) {
    const SharedAddress to = lane_row + channel * kElementBytes;
    const int i = channel / 4;
    if (channel + 16 <= kShape.head_size) {
      device::store_matrices(to, pair(i), pair(i + 1), pair(i + 2), pair(i + 3));
    } else {
      device::store_matrices(to, pair(i), pair(i + 1));
    }
  }
  device::fence_async_proxy();
  __syncwarp();
  if (device::elect_one()) {
    device::tma_store(params.maps.out, box.in(params, params.out), staging);
    device::tma_store_commit();
  }
}

/// Lane q of a quad gets word q of each of the four lanes, in their order.
__device__ inline uint4 transpose_in_quad(uint4 words) {
  const auto trade = [](std::uint32_t& low, std::uint32_t& high, int distance) {
    const bool upper = (lane_index() & distance) != 0;
    const std::uint32_t theirs = __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
    low = upper ? theirs : low;
    high = upper ? high : theirs;
  };
  trade(words.x, words.y, 1);
  trade(words.z, words.w, 1);
  trade(words.x, words.z, 2);
  trade(words.y, words.w, 2);
  return words;
}

/// Packed rows are not evenly spaced, so each quad stores its own, `kHalf` of two: as a final
/// result or, if the keys were split, as a partial one.
template <class Element, int kHalf, class Softmax, int kCount>
__device__ void write_packed_row(const Params& params, const PackedWork& work, int first_row,
                                 int first_channel, float v_scale, const Softmax& softmax,
                                 const float (&output)[kCount]) {
  const int lane = lane_index();
  const int index = first_row + lane / 4 + 8 * kHalf;
  const Row row = work.row(params, index);
  const bool real = index < work.rows;
  const bool reports = real && lane % 4 == 0 && first_channel == 0;
  const float total = softmax.total(kHalf);
  float lse = softmax.log_sum_exp(kHalf, total);
  float factor = total == 0 ? 0 : __fdividef(1, total);
  if (device::warp_uniform(work.cut.splits) > 1) {
    const std::int64_t partial = work.cut.row(row.query, row.head, params.heads) + work.split;
    if (reports) params.partials.lse[partial] = lse;
    params.partials.write(partial, output, kHalf, factor, first_channel, real);
    return;
  }

  const int token = work.queries.start + row.query;
  factor *= device::add_sink(params.sinks, row.head, lse) * v_scale;
  if (reports && params.lse)
    *reinterpret_cast<float*>(params.lse.at(work.sequence, token, row.head)) = lse;
  const int lane_channel = first_channel + 8 * (lane % 4);
  const int room = real ? params.value_size - lane_channel : 0;
  std::byte* to = params.out.at(work.sequence, token, row.head) + lane_channel * kElementBytes;
#pragma unroll
  for (int channel = 0; channel < 2 * kCount; channel += 32) {
    const auto pair = [&](int n) {
      const int i = channel / 2 + 4 * n + 2 * kHalf;
      return device::pack<Element>(output[i] * factor, output[i + 1] * factor);
    };
    const uint4 eight = transpose_in_quad({pair(0), pair(1), pair(2), pair(3)});
    if (channel < room) *reinterpret_cast<uint4*>(to + channel * kElementBytes) = eight;
  }
}

template <class Element, class Softmax, int kCount>
__device__ void write_packed_rows(const Params& params, const PackedWork& work, int first_row,
                                  int first_channel, const Softmax& softmax,
                                  const float (&output)[kCount]) {
  const int rows = device::warp_uniform(work.rows) - first_row;
  if (rows <= 0) return;
  const float v_scale = params.v_scale.of_head(work.kv_head);
  write_packed_row<Element, 0>(params, work, first_row, first_channel, v_scale, softmax, output);
  if (rows > 8)
    write_packed_row<Element, 1>(params, work, first_row, first_channel, v_scale, softmax, output);
  __syncwarp();
}

}  // namespace regard::hopper
