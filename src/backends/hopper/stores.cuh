// Two ways to write a warp's rows, from the item's `first_row` on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/hopper/params.cuh"
#include "gpu/attention/finish.cuh"

namespace regard::hopper {

/// Evenly spaced rows go through a staging tile to the copy engine.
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

/// The lanes that share a row store it, 16 channels at a time. Neighbours trade a word, so that
/// each has eight bytes and the four a whole sector.
template <class Element, TileShape kShape, class Softmax, int kChannels>
__device__ void write_directly(const Params& params, const Work& work, int first_row,
                               int first_channel, const Softmax& softmax,
                               const Fragment<kChannels>& output) {
  finish_rows<kTileOf<kShape>>(
      params, work, first_row, first_channel, softmax, output, [&](const FinishedRows& rows) {
        const int lane = lane_index_here();
        const bool odd = lane % 2 != 0;
        const int lane_channel = first_channel + (odd ? 8 : 0) + (lane & 2) * 2;
        for_each_half([&](int half) {
          if (lane_row(half, 0) >= rows.count) return;
          const RowPlace place = rows.places[half];
          std::byte* to =
              params.out.at(place.sequence, place.token, place.head) + lane_channel * kElementBytes;
          const int room = lane_row(half, lane) < rows.count ? params.value_size - lane_channel : 0;
#pragma unroll
          for (int channel = 0; channel < kChannels; channel += 16) {
            const std::uint32_t low =
                output.template packed<Element>(half, channel, rows.factors[half]);
            const std::uint32_t high =
                output.template packed<Element>(half, channel + 8, rows.factors[half]);
            const std::uint32_t theirs = __shfl_xor_sync(kWholeWarp, odd ? low : high, 1);
            const uint2 four{odd ? theirs : low, odd ? high : theirs};
            if (channel < room) *reinterpret_cast<uint2*>(to + channel * kElementBytes) = four;
          }
        });
      });
}

}  // namespace regard::hopper
