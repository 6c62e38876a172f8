// Writing a warp's rows, from the item's `first_row` on, with the copy engine.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/hopper/params.cuh"
#include "gpu/attention/finish.cuh"

namespace regard::hopper {

/// For evenly spaced rows, which go through a staging tile.
template <class Element, TileShape kShape, class Softmax>
__device__ void write_staged(const Params& params, const Work& work, int first_row,
                             std::byte* staging, const Softmax& softmax,
                             const Fragment<kShape.head_size>& output) {
  finish_rows<kTileOf<kShape>>(
      params, work, first_row, 0, softmax, output, [&](const FinishedRows& rows) {
        const auto pair = [&](int half, int channel) {
          return output.template packed<Element>(half, channel, rows.factors[half]);
        };
        if (elect_one()) tma_store_wait_read();  // The item before this one.
        __syncwarp();
        const int lane = lane_index();
        const SharedAddress own_row =
            shared_address(staging) +
            (lane % 16 * kShape.staging_pitch() + lane / 16 * 8) * kElementBytes;
#pragma unroll
        for (int channel = 0; channel < kShape.head_size; channel += 16) {
          const SharedAddress to = own_row + channel * kElementBytes;
          if (channel + 16 <= kShape.head_size) {
            store_matrices(to, pair(0, channel), pair(1, channel), pair(0, channel + 8),
                           pair(1, channel + 8));
          } else {
            store_matrices(to, pair(0, channel), pair(1, channel));
          }
        }
        fence_async_proxy();
        __syncwarp();
        const RowBox box{kFragmentRows, rows.count, work.queries.start + work.first_row + first_row,
                         work.head, work.sequence};
        if (elect_one()) tma_store(params.maps.out, box.in(params, params.out), staging);
      });
}

}  // namespace regard::hopper
