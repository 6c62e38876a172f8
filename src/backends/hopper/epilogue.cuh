// Writing a warp's finished rows.
#pragma once

#include <cstdint>

#include "backends/hopper/params.cuh"
#include "gpu/attention/logits.cuh"

namespace regard::hopper {

/// Normalises a warp's 16 rows and sends them out through its staging tile.
template <class Element, TileShape kShape, class Softmax>
__device__ void write_plain_rows(const Params& params, const Work& work, int warp,
                                 SharedAddress staging, const Softmax& softmax,
                                 const float (&output)[kShape.head_size / 2]) {
  const int lane = gpu::lane_index();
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
    return gpu::pack<Element>(output[2 * i] * inverse[i % 2], output[2 * i + 1] * inverse[i % 2]);
  };

  if (gpu::elect_one()) gpu::tma_store_wait_read();  // The tile before this one.
  __syncwarp();
  const SharedAddress lane_row =
      staging + (lane % 16 * kShape.staging_pitch() + lane / 16 * 8) * kElementBytes;
#pragma unroll
  for (int channel = 0; channel < kShape.head_size; channel += 16) {
    const SharedAddress to = lane_row + channel * kElementBytes;
    const int i = channel / 4;
    if (channel + 16 <= kShape.head_size) {
      gpu::store_matrices(to, pair(i), pair(i + 1), pair(i + 2), pair(i + 3));
    } else {
      gpu::store_matrices(to, pair(i), pair(i + 1));
    }
  }
  gpu::fence_async_proxy();
  __syncwarp();
  if (gpu::elect_one()) {
    gpu::tma_store(params.maps.out, box.in(params, params.out), staging);
    gpu::tma_store_commit();
  }
}

/// Stores one of a lane's two rows, 16 channels of each quad at a time. Neighbours trade a word, so
/// that each has eight bytes and the quad a whole sector.
template <class Element, int kCount>
__device__ void store_row(std::byte* to, int channels, const float (&output)[kCount], int half,
                          float factor) {
  const bool odd = lane_index() % 2 != 0;
  const int lane_channel = (odd ? 8 : 0) + (lane_index() & 2) * 2;
  to += lane_channel * kElementBytes;
#pragma unroll
  for (int channel = 0; channel < 2 * kCount; channel += 16) {
    const int i = channel / 2 + 2 * half;
    const std::uint32_t low = gpu::pack<Element>(output[i] * factor, output[i + 1] * factor);
    const std::uint32_t high = gpu::pack<Element>(output[i + 4] * factor, output[i + 5] * factor);
    const std::uint32_t theirs = __shfl_xor_sync(kWholeWarp, odd ? low : high, 1);
    const uint2 four{odd ? theirs : low, odd ? high : theirs};
    if (channel < channels - lane_channel)
      *reinterpret_cast<uint2*>(to + channel * kElementBytes) = four;
  }
}

/// Packed rows are not evenly spaced, so each quad stores its own two: as final results or, if the
/// keys were split, as partial ones.
template <class Element, class Softmax, int kCount>
__device__ void write_packed_rows(const Params& params, const PackedWork& work, int first_row,
                                  int first_channel, const Softmax& softmax,
                                  const float (&output)[kCount]) {
  const int rows = gpu::warp_uniform(work.rows) - first_row;
  if (rows <= 0) return;
  const bool split = gpu::warp_uniform(work.cut.splits) > 1;
  const int lane = gpu::lane_index_here();
  const bool reports = lane % 4 == 0 && first_channel == 0;
  const auto real = [&](int half) { return lane / 4 + 8 * half < rows; };
  Row row[2];
  float total[2];
  float factor[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    row[half] = work.row(params, first_row + lane / 4 + 8 * half);
    total[half] = softmax.total(half);
    factor[half] = total[half] == 0 ? 0 : __fdividef(1, total[half]);
  }
  if (split) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (8 * half >= rows) break;
      const std::int64_t partial =
          work.cut.row(row[half].query, row[half].head, params.heads) + work.split;
      if (reports && real(half))
        params.partials.lse[partial] = softmax.log_sum_exp(half, total[half]);
      params.partials.write(partial, output, half, factor[half], first_channel, real(half));
    }
    __syncwarp();
    return;
  }

  const auto place = [&](const gpu::Array& array, int half) {
    return array.at(work.sequence, work.queries.start + row[half].query, row[half].head);
  };
  std::byte* const to[2] = {place(params.out, 0), place(params.out, 1)};
  float v_scale = params.v_scale.value;
  if (params.sinks || params.lse || params.v_scale.per_head) {
    v_scale = params.v_scale.of_head(work.kv_head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float lse = softmax.log_sum_exp(half, total[half]);
      factor[half] *= gpu::add_sink(params.sinks, row[half].head, lse);
      if (reports && real(half) && params.lse)
        *reinterpret_cast<float*>(place(params.lse, half)) = lse;
    }
    __syncwarp();
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (8 * half >= rows) break;
    store_row<Element>(to[half] + first_channel * kElementBytes,
                       real(half) ? params.value_size - first_channel : 0, output, half,
                       factor[half] * v_scale);
  }
}

}  // namespace regard::hopper
