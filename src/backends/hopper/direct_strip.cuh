// A direct tile's loop for one strip of wide or latent heads, whose 512 channels no warp could
// hold.
//
// Each of eight warps makes the scores of 16 keys over half of the channels. All then read the
// whole tile's scores and make the same weights, each for its own 64 channels of the output.
#pragma once

#include <cstdint>

#include "backends/hopper/direct_products.cuh"
#include "gpu/attention/finish.cuh"
#include "gpu/attention/scores.cuh"
#include "gpu/attention/softmax.cuh"

namespace regard::hopper {

template <class Element, TileShape kShape>
__device__ void attend_halved_strip(const Params& params, DirectStorage<kShape>& shared,
                                    const Work& work, std::uint32_t item, int warp) {
  using Stream = DirectStream<kShape>;
  using Products = DirectProducts<Element, kShape>;
  using Softmax = OnlineSoftmax<typename Products::Weight, kShape.keys>;
  constexpr int kSteps = kShape.keys / kStepKeys;

  Stream stream(params, shared, work, warp, Stream::whole_tiles(work));
  const Products products(params, shared, work, 0);
  const ScoreRules<kTileOf<kShape>> rules(params, work, 0);
  Softmax softmax;
  softmax.reset();
  typename Products::Output output{};
  stream.template for_each_whole_tile<false>(
      item, [&](SharedAddress tile, int first_key, auto refill) {
        refill();
        const int own_key = warp % kSteps * kStepKeys;
        Fragment<kStepKeys> part;
        products.score(part, tile + own_key * kWideBytes);
#pragma unroll
        for (int key = 0; key < kStepKeys; key += 8) {
          const float* four = part.block(key);
          shared.scores[warp / kSteps][(own_key + key) / 8][lane_index()] = {four[0], four[1],
                                                                             four[2], four[3]};
        }
        meet_consumers<kShape>();

        typename Softmax::Scores scores;
#pragma unroll
        for (int key = 0; key < kShape.keys; key += 8) {
          const float4 even = shared.scores[0][key / 8][lane_index()];
          const float4 odd = shared.scores[1][key / 8][lane_index()];
          scores.set(0, key, {even.x + odd.x, even.y + odd.y});
          scores.set(1, key, {even.z + odd.z, even.w + odd.w});
        }
        rules.apply(scores, 0, {first_key, kSeen}, NoMaskRows{});
        typename Softmax::Weights weights;
        softmax.next_tile(scores, rules.scale_log2(), weights, output,
                          !softmax.settled() || rules.rising());
#pragma unroll
        for (int key = 0; key < kShape.keys; key += kStepKeys)
          Products::mix(output, weights.block(key), tile + key * kWideBytes);
      });
  write_rows<Element, kTileOf<kShape>>(params, work, 0, warp * Products::kChannels, softmax,
                                       Products::in_order(output));
}

}  // namespace regard::hopper
