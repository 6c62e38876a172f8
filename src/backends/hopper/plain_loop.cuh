// The main loop of a plain tile: consecutive queries of one head, with no score options.
#pragma once

#include "backends/hopper/staging.cuh"
#include "backends/hopper/warpgroup.cuh"
#include "gpu/attention/scores.cuh"

namespace regard::hopper {

template <class Element, TileShape kShape>
__device__ void run_plain_loop(const Params& params, PlainStorage<kShape>& shared, int warp) {
  Warpgroup<Element, kShape> own(params, shared, warp);

  const auto attend = [&](const Work& work, int key_tiles) {
    const ScoreRules<kTileOf<kShape>> rules(params, work, own.first_row());
    int first_key = warp_uniform(work.first_key);
    rules.apply(own.scores, own.first_row(), first_key);
    own.softmax.first_tile(own.scores, rules.scale_log2(), own.weights);
#pragma unroll 1
    for (int left = key_tiles - 1; left > 0; --left) {
      own.next_scores_and_output();
      if (left == 1) own.release_queries();
      first_key += kShape.keys;
      rules.apply(own.scores, own.first_row(), first_key);
      own.softmax.next_tile(own.scores, rules.scale_log2(), own.weights, own.output);
    }
  };
  own.for_each_item(attend, [&](const Work& work) {
    write_staged<Element, kShape>(params, work, own.first_row(), shared.staging[warp], own.softmax,
                                  own.output);
  });
  if (elect_one()) tma_store_wait_read();
}

}  // namespace regard::hopper
