// Keeping the memory busy while a decoding kernel awaits the one before it and makes its schedule.
#pragma once

#include <cstddef>

#include "backends/hopper/params.cuh"

namespace regard::hopper {

/// Has L2 fetch a few tokens' keys and values, which some block is sure to need. `warp` counts over
/// the grid. The tokens are spread evenly, so that no block later runs on hits alone and leaves the
/// memory idle.
///
/// The kernel before may still be writing the lengths and the block table. Old values only waste
/// the fetch, so long as they are not left in L1 for later reads to find.
__device__ inline void warm_cache(const Params& params, unsigned warp) {
  const auto& [slots, tokens, pieces, key_bytes, value_bytes] = params.warming;
  const int sequence = static_cast<int>(warp % params.batch.size);
  const int slot = static_cast<int>(warp / params.batch.size);
  if (slot >= slots) return;
  const Span keys = params.batch.keys.span<Read::past_l1>(sequence);
  const bool runs = params.batch.queries.span<Read::past_l1>(sequence).length != 0;
  const KeyRange seen = params.visibility.band.seen_by(keys.length - 1, keys.length);
  const int stride = ceil_div(max(seen.end - seen.begin, 0), slots);
  const int first = seen.begin + slot * stride;
  const int count = warp_uniform(runs ? min(min(tokens, stride), seen.end - first) * pieces : 0);
  // The lanes stay together, or ptxas would doubt that they do in all that follows.
#pragma unroll 1
  for (int done = 0; done < count; done += kWarpSize) {
    const int index = done + lane_index();
    const KeyPlace place = params.pages.locate<Read::past_l1>(
        params.pages.table.at(sequence), index < count ? first + index / pieces : -1);
    const auto fetch = [&](const Array& array, int bytes) {
      const std::byte* base = params.pages.base(array, sequence, keys.start, index % pieces);
      if (bytes != 0 && params.pages.holds(place)) prefetch_run_to_l2(place.in(array, base), bytes);
    };
    fetch(params.k, key_bytes);
    fetch(params.v, value_bytes);
  }
}

}  // namespace regard::hopper
