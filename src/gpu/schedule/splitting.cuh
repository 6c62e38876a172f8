// Cutting sequences into query tiles and runs of keys, from the lengths as they are at run time.
// Every block works it out alike, so none waits for another.
#pragma once

#include <cstdint>

#include "gpu/schedule/job.cuh"
#include "gpu/schedule/runs.hpp"

namespace regard::gpu {

/// One sequence of the batch.
template <Tile kTile>
struct Sequence {
  Span queries;
  Span keys;

  __device__ static Sequence read(const Job& job, int index) {
    return {job.batch.queries.span(index), job.batch.keys.span(index)};
  }

  __device__ int rows(const Job& job) const {
    return queries.length * (kTile.packed ? job.rows_per_token.value : 1);
  }

  __device__ bool thin(const Job& job) const { return rows(job) <= kThinRows; }

  __device__ int tiles(const Job& job) const {
    const int paired = Team<kTile>(job).paired;
    return (ceil_div(rows(job), kTile.rows) + paired) >> paired;
  }

  /// Of its last query tile; at least 1.
  __device__ int key_tiles(const Job& job) const {
    const KeyRange seen = job.visibility.band.seen_by_any(
        keys.length - min(queries.length, Team<kTile>(job).rows()), keys.length - 1, keys.length);
    // The width of `indices` follows the batch, so it may not decide an invariant result.
    const bool listed = job.lists_keys<kTile>() && !job.batch_invariant;
    const int count = seen.end - seen.begin;
    return ceil_div(max(listed ? min(count, job.lists.length) : count, 1), kTile.keys);
  }
};

/// Whether blocks would finish far apart on `items` whose `longest` has that many key tiles.
__device__ inline bool ends_unevenly(const Job& job, const Tile& tile, unsigned teams, int items,
                                     int longest, float share) {
  // A thin block is faster once its neighbour on the SM has finished, so a wave can end halfway.
  const unsigned step = tile.joins ? min(job.multiprocessors, teams) : teams;
  const unsigned steps = ceil_div(items, step);
  const float waves = tile.joins ? fmaxf(__fdividef(steps * step, teams), 1) : steps;
  return waves * longest > ceilf(share);
}

/// Decides into how many runs each sequence's keys are cut.
template <Tile kTile>
struct Splitter {
  RunLengths runs;
  bool splits_any;  // False only if no sequence is split.
  bool mixed;       // The batch has thin sequences and others.

  /// Called by a whole warp.
  __device__ static Splitter of(const Job& job) {
    Splitter splitter{};
    if (!kTile.packed || job.partials.cuts == nullptr) return splitter;
    float total = 0;
    int longest = 0;
    bool thin = false;
    bool wide = false;
    for_each_sequence(job, [&](Sequence<kTile> sequence) {
      total += static_cast<float>(sequence.tiles(job)) * sequence.key_tiles(job);
      longest = max(longest, sequence.key_tiles(job));
      thin |= sequence.thin(job);
      wide |= !sequence.thin(job);
    });
    splitter.mixed = __any_sync(kWholeWarp, thin) && __any_sync(kWholeWarp, wide);
    splitter.splits_any = job.batch_invariant;
    if (job.batch_invariant) return splitter;

    const unsigned teams = Team<kTile>(job).count();
    total = warp_reduce(total, [](float a, float b) { return a + b; });
    const float share = __fdividef(total * job.parts, teams);
    constexpr Tile kCopy = kTile;
    if (stays_whole(kCopy, share, warp_max(longest)) && __any_sync(kWholeWarp, wide))
      return splitter;
    splitter.runs.share = kTile.slack_eighths / 8.F * share;
    std::uint32_t items = 0;
    longest = 0;
    bool cut = false;
    for_each_sequence(job, [&](Sequence<kTile> sequence) {
      const int ways = splitter.splits(job, sequence);
      items += sequence.tiles(job) * ways;
      longest = max(longest, ceil_div(sequence.key_tiles(job), ways));
      cut |= ways > 1;
    });
    splitter.runs.uneven = ends_unevenly(job, kCopy, teams, warp_sum(items) * job.parts,
                                         warp_max(longest), splitter.runs.share);
    splitter.splits_any = splitter.runs.uneven || __any_sync(kWholeWarp, cut);
    return splitter;
  }

  __device__ int splits(const Job& job, Sequence<kTile> sequence) const {
    const int key_tiles = sequence.key_tiles(job);
    constexpr Tile kCopy = kTile;
    if (job.batch_invariant)
      return invariant_splits(kCopy, sequence.queries.length, sequence.rows(job), key_tiles);
    const float run = runs.of(kCopy, min(sequence.rows(job), Team<kTile>(job).rows()));
    return ceil_div(key_tiles, __float2int_ru(run));
  }

 private:
  template <class Visit>
  __device__ static void for_each_sequence(const Job& job, Visit visit) {
#pragma unroll 1
    for (int index = lane_index(); index < job.batch.size; index += kWarpSize) {
      const auto sequence = Sequence<kTile>::read(job, index);
      if (sequence.queries.length != 0) visit(sequence);
    }
    __syncwarp();
  }
};

}  // namespace regard::gpu
