// What `block_mask` leaves of an item's keys.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/attention/work.cuh"

namespace regard::gpu {

/// The first key tile from `first_key` on in which some row of the item has a visible block, or
/// else a key past the run. A whole warp calls it, and every warp of the block gets the same.
template <Tile kTile>
__device__ int next_seen_tile(const Problem& problem, const Work& work, int first_key) {
  const BlockMask& blocks = problem.block_mask;
  if (!kTile.support.has(Feature::block_mask) || !blocks.entries || problem.lists_keys<kTile>())
    return first_key;
  if (first_key >= work.run.end) return first_key;
  const int first_row = blocks.row_of(work.row<kTile>(problem, 0).query);
  const int last_row = blocks.row_of(work.row<kTile>(problem, work.rows - 1).query);
  const int heads = blocks.entries.strides[1] != 0 && kTile.packed ? problem.group : 1;
  const int last = blocks.column_of(work.run.end - 1);
#pragma unroll 1
  for (int first = blocks.column_of(first_key); first <= last; first += kWarpSize) {
    const int column = min(first + lane_index_here(), last);
    bool seen = false;
#pragma unroll 1
    for (int head = work.head; head < work.head + heads; ++head) {
#pragma unroll 1
      for (int row = first_row; row <= last_row; ++row)
        seen |= *blocks.entries.at(work.sequence, head, row, column) != std::byte{0};
    }
    if (const int lane = first_lane(seen); lane >= 0) {
      const int key = max(blocks.first_key_of(first + lane), first_key);
      return key - (key - first_key) % kTile.keys;
    }
  }
  return work.run.end;
}

}  // namespace regard::gpu
