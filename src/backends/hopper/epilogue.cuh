// Writing a warp's finished rows.
#pragma once

#include <cstdint>

#include "backends/hopper/params.cuh"

namespace regard::hopper {

/// Normalises a warp's 16 rows and sends them out through its staging tile.
template <class Element, TileShape kShape, class Softmax>
__device__ void write_rows(const Params& params, const Work& work, int warp, SharedAddress staging,
                           const Softmax& softmax, const float (&output)[kShape.head_size / 2]) {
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
    device::tma_store(params.maps.out, box.in(params.out, params.anchor), staging);
    device::tma_store_commit();
  }
}

}  // namespace regard::hopper
