// Walking an item's key tiles, past those that its masks hide. All here is called by whole warps,
// and every warp gets the same answer.
#pragma once

#include "gpu/attention/work.cuh"

namespace regard::gpu {

struct KeyTile {
  int first_key;  // Past the run if there is no such tile.
  int marks;      // `Mark`s.

  __device__ bool has(Mark mark) const { return (marks & mark) != 0; }
};

/// Lane n gets the marks of the tile n after the one at `first_key`.
template <Tile kTile>
__device__ int marks_from(const Problem& problem, const Work& work, int first_key) {
  const int key = first_key + lane_index_here() * kTile.keys;
  const unsigned column = min(static_cast<unsigned>(key) / kTile.keys, problem.marks.columns - 1U);
  return key < work.run.end ? problem.marks.data[work.first_mark + column] : 0;
}

/// The first tile from `first_key` on in which some row may see a key.
template <Tile kTile>
__device__ KeyTile seen_tile(const Problem& problem, const Work& work, int first_key) {
  if (!kTile.support.masks()) return {first_key, kSeen};
  if (problem.marks.data == nullptr) return {first_key, problem.marks.otherwise};
#pragma unroll 1
  for (const int end = warp_uniform(work.run.end); first_key < end;
       first_key += kWarpSize * kTile.keys) {
    const int marks = marks_from<kTile>(problem, work, first_key);
    if (const int lane = first_lane(marks != 0); lane >= 0)
      return {first_key + lane * kTile.keys, warp_uniform(from_lane(marks, lane))};
  }
  return {first_key, kSeen};
}

/// Makes `work` begin at its first such tile, and count only those. The lanes may share it.
template <Tile kTile>
__device__ void skip_hidden_tiles(const Problem& problem, Work& work) {
  if (!problem.marked<kTile>()) return;
  __syncwarp();
  const int first_key = seen_tile<kTile>(problem, work, work.first_key).first_key;
  int count = 0;
#pragma unroll 1
  for (int key = first_key; key < work.run.end; key += kWarpSize * kTile.keys)
    count += __popc(__ballot_sync(kWholeWarp, marks_from<kTile>(problem, work, key) != 0));
  __syncwarp();
  work.key_tiles = max(count, 1);
  if (count == 0) {
    work.run = {};
  } else {
    work.first_key = first_key;
  }
  __syncwarp();
}

}  // namespace regard::gpu
