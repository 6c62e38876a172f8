// The main loop of a packed tile: the heads of a group, with any keys and score options.
#pragma once

#include "backends/hopper/warpgroup.cuh"
#include "gpu/attention/finish.cuh"
#include "gpu/attention/scores.cuh"

namespace regard::hopper {

/// Makes a key tile's weights while the output product of the tile before it runs. False if the
/// tile must be done again. `rows` are this warp's.
template <class Element, TileShape kShape>
__device__ bool weigh_early(Warpgroup<Element, kShape>& own, float scale_log2, int rows) {
  // As many pairs of weights as the spare registers hold.
  constexpr int kEarly = kShape.warpgroups > 2 ? 2 : kShape.own_channels() > 128 ? 6 : 12;
  const auto wait = [&] { own.finish_output_here(); };
  if (kShape.thin() && rows <= kFragmentRows / 2)
    return own.softmax.template try_tile<kEarly, 1>(own.scores, scale_log2, own.weights, wait);
  return own.softmax.template try_tile<kEarly, 2>(own.scores, scale_log2, own.weights, wait);
}

template <class Element, TileShape kShape>
__device__ __forceinline__ void run_packed_loop(const Params& params, PackedStorage<kShape>& shared,
                                                int warp) {
  Warpgroup<Element, kShape> own(params, shared, warp);

  // The outer loop takes a key tile with every rule. The inner one takes those after it for as long
  // as they need none, which is nearly all. So the rules, which are much code, exist once.
  const auto attend = [&](const Work& work, int key_tiles) __attribute__((always_inline)) {
    const ScoreRules<kTileOf<kShape>> rules(params, work, own.first_row());
    // In decoding most warps have no rows, and only take part in the products.
    const int rows = warp_uniform(work.rows) - own.first_row();
    KeyTile tile = own.first_tile(work);
    const auto pass = [&] { tile = own.turn_to(work, own.tile_after(work, tile)); };
    own.softmax.reset();
    int running = false;  // The output product of the tile before. ptxas would spill a bool.
#pragma unroll 1
    for (int left = key_tiles;;) {
      if (rows > 0) {
        own.apply(rules, tile);
        pass();
      }
      own.finish_output(running);
      if (rows > 0) {
        own.softmax.next_tile(own.scores, rules.scale_log2(), own.weights, own.output,
                              !own.softmax.settled() || rules.rising(), own.has_output);
      }
#pragma unroll 1
      for (;; pass()) {
        if (--left == 0) return;
        own.next_scores();
        running = left == 1 || !own.softmax.settled() || !rules.leaves(tile);
        if (running || !weigh_early(own, rules.scale_log2(), rows)) break;
      }
      if (left == 1) own.release_queries();
    }
  };
  own.for_each_item(attend, [&](const Work& work) {
    if constexpr (kShape.kv_heads == 1) {
      write_rows<Element, kTileOf<kShape>>(params, work, own.first_row(), 0, own.softmax,
                                           own.output);
    } else {
      Fragment<kShape.value_size> output;
      own.pick(output, own.output);
      write_rows<Element, kTileOf<kShape>>(params, work, own.first_row(), 0, own.softmax, output);
    }
  });
}

}  // namespace regard::hopper
