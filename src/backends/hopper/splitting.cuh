// Cutting sequences' keys into runs, from the lengths as they are at run time. Every block's
// scheduler works it out alike, so no block waits for another.
#pragma once

#include <cstdint>

#include "backends/hopper/params.cuh"
#include "backends/hopper/splitting.hpp"
#include "gpu/schedule/schedule.cuh"

namespace regard::hopper {

/// KV heads, counting those of one tile as one.
template <TileShape kShape>
__device__ int tile_heads(const Params& params) {
  return static_cast<int>(static_cast<unsigned>(params.kv_heads) / kShape.kv_heads);
}

/// Of the sequence's last query tile; at least 1.
template <TileShape kShape>
__device__ int most_key_tiles(const Params& params, Span queries, Span keys) {
  const KeyRange seen = params.visibility.band.seen_by_any(
      keys.length - min(queries.length, Team<kShape>(params).rows()), keys.length - 1, keys.length);
  // The width of `indices` follows the batch, so it may not decide an invariant result.
  const bool listed = params.lists.keys != nullptr && !params.batch_invariant;
  const int count = seen.end - seen.begin;
  return ceil_div(max(listed ? min(count, params.lists.length) : count, 1), kShape.keys);
}

/// For the schedule: a packed tile is one item for each KV head and run of keys.
///
/// A block's share is the batch's key tiles over the number of blocks. If runs of about one share
/// fill the grid evenly, as they do when sequences are alike, nothing is cut finer. Otherwise runs
/// are short, so that the blocks finish together whatever the order.
template <TileShape kShape>
class PackedTiling {
 public:
  /// Which sequences a queue holds. Thin ones need only one warpgroup and wait for memory.
  enum Queue : std::uint8_t { kWide, kThin, kAll };

  /// Called by a whole warp.
  __device__ explicit PackedTiling(const Params& params) : params_(params) {
    if (params.partials.cuts == nullptr) return;
    float total = 0;
    unsigned present = 0;
    for_each_sequence([&](Span queries, Span keys) {
      total += static_cast<float>(tiles(queries)) * static_cast<float>(key_tiles(queries, keys));
      present |= 1U << queue_of(queries);
    });
    mixed_ = __reduce_or_sync(kWholeWarp, present) == (1U << kWide | 1U << kThin);
    splits_any_ = params.batch_invariant;
    if (params.batch_invariant) return;
    for (int step = kWarpSize / 2; step > 0; step /= 2)
      total += __shfl_xor_sync(kWholeWarp, total, step);
    const float share = kSlack * __fdividef(total * static_cast<float>(heads()),
                                            static_cast<float>(team().count()));
    coarse_ = max(__float2int_ru(share), 1);

    std::uint32_t items = 0;
    int longest = 0;
    bool cut = false;
    for_each_sequence([&](Span queries, Span keys) {
      const int ways = splits(queries, keys);
      items += tiles(queries) * ways;
      longest = max(longest, ceil_div(key_tiles(queries, keys), ways));
      cut |= ways > 1;
    });
    const std::uint32_t waves = ceil_div(gpu::warp_sum(items) * heads(), team().count());
    const bool uneven = std::int64_t{waves} * __reduce_max_sync(kWholeWarp, longest) > coarse_;
    if (uneven) fine_per_row_ = share / kPartialRowsPerBlock;
    splits_any_ = uneven || __any_sync(kWholeWarp, cut);
  }

  /// False only if no sequence is split.
  __device__ bool splits_any() const { return splits_any_; }

  /// Whether the batch has both wide and thin sequences.
  __device__ bool mixed() const {
    return kShape.rows() > kRowsPerWarpgroup && mixed_ && !team().paired;
  }
  __device__ void serve(int queue) { queue_ = static_cast<Queue>(queue); }
  __device__ Queue queue() const { return queue_; }

  __device__ int tiles(Span queries) const {
    if (kShape.rows() > kRowsPerWarpgroup && queue_ != kAll && queue_ != queue_of(queries))
      return 0;
    return (ceil_div(rows(queries), kShape.rows()) + team().paired) >> team().paired;
  }
  __device__ int parts(Span queries, Span keys) const { return heads() * splits(queries, keys); }
  __device__ int weight(Span keys) const { return ceil_div(keys.length, kShape.keys); }

  /// A prompt's causal tiles differ in length. Two waves of them are enough to end evenly, and
  /// their keys still fit L2.
  __device__ int abreast(const gpu::QueryTile& tile) const {
    if (kShape.rows() <= kRowsPerWarpgroup || tile.keys.length / 2 > tile.queries.length) return 1;
    return min(ceil_div(2 * team().count(), tiles(tile.queries)), heads());
  }

  __device__ int splits(Span queries, Span keys) const {
    if (params_.partials.cuts == nullptr) return 1;
    const int steps = key_tiles(queries, keys);
    if (params_.batch_invariant) {
      if (queries.length > kInvariantQueries || queue_of(queries) == kWide) return 1;
      return min(ceil_div(steps, kInvariantRun / kShape.keys), kInvariantSplits);
    }
    // A partial result costs in proportion to its rows.
    const int tile_rows = min(rows(queries), team().rows());
    const int fine =
        __float2int_ru(fine_per_row_ * static_cast<float>(max(tile_rows, kRowsPerWarp)));
    return ceil_div(steps, max(min(fine, coarse_), max(shortest_run(tile_rows) / kShape.keys, 1)));
  }

 private:
  /// Runs may be this much longer than a share, rather than leave a few over for another wave.
  static constexpr float kSlack = 1.125F;

  __device__ int heads() const { return tile_heads<kShape>(params_); }
  __device__ Team<kShape> team() const { return Team<kShape>(params_); }

  template <class Visit>
  __device__ void for_each_sequence(Visit visit) const {
#pragma unroll 1
    for (int sequence = lane_index(); sequence < params_.batch.size; sequence += kWarpSize) {
      const Span queries = params_.batch.queries.span(sequence);
      const Span keys = params_.batch.keys.span(sequence);
      if (queries.length != 0) visit(queries, keys);
    }
    __syncwarp();
  }

  __device__ int rows(Span queries) const { return queries.length * params_.rows_per_token.value; }

  __device__ Queue queue_of(Span queries) const {
    return rows(queries) <= kRowsPerWarpgroup ? kThin : kWide;
  }

  __device__ int key_tiles(Span queries, Span keys) const {
    return most_key_tiles<kShape>(params_, queries, keys);
  }

  const Params& params_;
  int coarse_ = 1;  // Key tiles in a run.
  float fine_per_row_ = INFINITY;
  bool mixed_ = false;
  bool splits_any_ = false;
  Queue queue_ = kAll;
};

}  // namespace regard::hopper
