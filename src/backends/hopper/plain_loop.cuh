// The main loop of a plain tile: consecutive queries of one head, with no score options but masks.
#pragma once

#include "backends/hopper/warpgroup.cuh"
#include "gpu/attention/finish.cuh"
#include "gpu/attention/scores.cuh"

namespace regard::hopper {

/// The copy engine writes a warp's rows, which are evenly spaced, from a staging tile.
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

template <class Element, TileShape kShape>
__device__ void run_plain_loop(const Params& params, PlainStorage<kShape>& shared, int warp) {
  Warpgroup<Element, kShape> own(params, shared, warp);

  const auto attend = [&](const Work& work, int key_tiles) {
    const ScoreRules<kTileOf<kShape>> rules(params, work, own.first_row());
    // A mask is enough work that a warp without rows should leave the SM to the others.
    const bool idle = kShape.masks && warp_uniform(work.rows) <= own.first_row();
    KeyTile tile = own.first_tile(work);
    if (!idle) {
      own.apply(rules, tile);
      tile = own.turn_to(work, own.tile_after(work, tile));
      own.softmax.first_tile(own.scores, rules.scale_log2(), own.weights);
    }
#pragma unroll 1
    for (int left = key_tiles - 1; left > 0; --left) {
      KeyTile next{};
      own.next_scores_and_output([&] { next = own.tile_after(work, tile); });
      if (left == 1) own.release_queries();
      if (idle) continue;
      own.apply(rules, tile);
      tile = own.turn_to(work, next);
      own.softmax.next_tile(own.scores, rules.scale_log2(), own.weights, own.output,
                            kShape.masks && !own.softmax.settled());
    }
  };
  own.for_each_item(attend, [&](const Work& work) {
    if constexpr (kShape.masks) {
      write_rows<Element, kTileOf<kShape>>(params, work, own.first_row(), 0, own.softmax,
                                           own.output);
    } else {
      write_staged<Element, kShape>(params, work, own.first_row(), shared.staging[warp],
                                    own.softmax, own.output);
    }
  });
  if (elect_one()) tma_store_wait_read();
}

}  // namespace regard::hopper
