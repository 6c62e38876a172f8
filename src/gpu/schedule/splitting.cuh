// Cutting sequences into query tiles and runs of keys, from the lengths as they are at run time.
// Every block works it out alike, so none waits for another.
#pragma once

#include <cstdint>

#include "gpu/attention/work.cuh"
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
    bool thin = false;
    bool wide = false;
    for_each_sequence(job, [&](Sequence<kTile> sequence) {
      total += static_cast<float>(sequence.tiles(job)) * sequence.key_tiles(job);
      thin |= sequence.thin(job);
      wide |= !sequence.thin(job);
    });
    splitter.mixed = __any_sync(kWholeWarp, thin) && __any_sync(kWholeWarp, wide);
    splitter.splits_any = job.batch_invariant;
    if (job.batch_invariant) return splitter;

    const unsigned teams = Team<kTile>(job).count();
    total = warp_reduce(total, [](float a, float b) { return a + b; });
    splitter.runs.share = kTile.slack_eighths / 8.F * __fdividef(total * job.parts, teams);
    std::uint32_t items = 0;
    int longest = 0;
    bool cut = false;
    for_each_sequence(job, [&](Sequence<kTile> sequence) {
      const int ways = splitter.splits(job, sequence);
      items += sequence.tiles(job) * ways;
      longest = max(longest, ceil_div(sequence.key_tiles(job), ways));
      cut |= ways > 1;
    });
    // A thin block is faster once its neighbour on the SM has finished, so a wave can end halfway.
    const unsigned step = kTile.joins ? min(job.multiprocessors, teams) : teams;
    const unsigned steps = ceil_div(warp_sum(items) * job.parts, step);
    const float waves = kTile.joins ? fmaxf(__fdividef(steps * step, teams), 1) : steps;
    splitter.runs.uneven = waves * warp_max(longest) > ceilf(splitter.runs.share);
    splitter.splits_any = splitter.runs.uneven || __any_sync(kWholeWarp, cut);
    return splitter;
  }

  __device__ int splits(const Job& job, Sequence<kTile> sequence) const {
    const int key_tiles = sequence.key_tiles(job);
    if (job.batch_invariant) {
      if (sequence.queries.length > kInvariantQueries || !sequence.thin(job)) return 1;
      return min(ceil_div(key_tiles, kInvariantRun / kTile.keys), kInvariantSplits);
    }
    constexpr Tile kCopy = kTile;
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

/// What a ticket stands for.
template <Tile kTile>
struct Item {
  int sequence = -1;  // The ticket is past the last.
  int tile;           // Among the sequence's.
  int part;           // Counts heads, then slices of the values, then runs of keys.
  Sequence<kTile> spans;
  Cut cut;  // No splits at all: there is nothing to do.

  __device__ explicit operator bool() const { return sequence >= 0; }

  __device__ Work work(const Job& job) const {
    Work work{.first_row = tile * Team<kTile>(job).rows(),
              .queries = spans.queries,
              .keys = spans.keys,
              .sequence = sequence,
              .cut = cut};
    work.rows = min(spans.rows(job) - work.first_row, Team<kTile>(job).rows());
    place_part(job, work);
    KeyRange all{};
    if (job.lists_keys<kTile>()) {
      const int query = job.rows_per_token.divide(work.first_row);
      work.rows = min(query * job.rows_per_token.value + job.group - work.first_row, work.rows);
      all.end = job.lists.counts[work.listed_token<kTile>(job)];
    } else {
      all = job.seen_by_any<kTile>(sequence, work.position<kTile>(job, 0),
                                   work.position<kTile>(job, work.rows - 1), spans.keys.length);
    }
    place_run(job, work, all);
    return work;
  }

 private:
  /// Then the divisions, which are slow, are not needed.
  __device__ bool whole() const { return !kTile.packed || cut.splits == 1; }

  __device__ void place_part(const Job& job, Work& work) const {
    work.split = whole() ? 0 : static_cast<int>(static_cast<unsigned>(part) / job.parts);
    int head_part = part - work.split * job.parts;
    if (kTile.slices_values && head_part >= job.head_parts) {
      work.first_channel = head_part / job.head_parts * kTile.value_size;
      head_part %= job.head_parts;
    }
    work.kv_head = kTile.packed ? head_part * kTile.kv_heads : head_part / job.group;
    work.head = kTile.packed ? work.kv_head * job.group : head_part;
  }

  /// Runs are whole key tiles, so only the true ends of `all` need a mask.
  __device__ void place_run(const Job& job, Work& work, KeyRange all) const {
    const int aligned = all.begin & -job.key_alignment;
    const bool aligns = kTile.support.paged && all.end > aligned + job.key_alignment;
    const int origin = aligns ? aligned : all.begin;
    const unsigned tiles = ceil_div(max(all.end - origin, 0), kTile.keys);
    const unsigned each = whole() ? tiles : tiles / cut.splits;
    const unsigned longer = whole() ? 0 : tiles - each * cut.splits;
    const unsigned split = work.split;
    const int own = static_cast<int>(each + (split < longer ? 1 : 0));
    work.first_key = origin + static_cast<int>(split * each + min(split, longer)) * kTile.keys;
    work.run = whole() ? all
                       : KeyRange{max(work.first_key, all.begin),
                                  min(work.first_key + own * kTile.keys, all.end)};
    work.key_tiles = max(own, 1);
  }
};

}  // namespace regard::gpu
