// Cutting sequences' keys into runs, from the lengths as they are at run time. Every block's
// scheduler works it out alike, so no block waits for another.
#pragma once

#include <cstdint>

#include "backends/hopper/params.cuh"
#include "backends/hopper/splitting.hpp"
#include "device/schedule.cuh"

namespace regard::hopper {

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
    if (params.batch_invariant) return;
    for (int step = kWarpSize / 2; step > 0; step /= 2)
      total += __shfl_xor_sync(kWholeWarp, total, step);
    const float share = kSlack * __fdividef(total * static_cast<float>(params.kv_heads),
                                            static_cast<float>(gridDim.x));
    coarse_ = max(__float2int_ru(share), 1);

    std::uint32_t items = 0;
    int longest = 0;
    for_each_sequence([&](Span queries, Span keys) {
      items += tiles(queries) * parts(queries, keys);
      longest = max(longest, ceil_div(key_tiles(queries, keys), splits(queries, keys)));
    });
    const std::uint32_t waves = (device::warp_sum(items) + gridDim.x - 1) / gridDim.x;
    if (std::int64_t{waves} * __reduce_max_sync(kWholeWarp, longest) > coarse_)
      fine_per_row_ = share / kPartialRowsPerBlock;
  }

  /// Whether the batch has both wide and thin sequences.
  __device__ bool mixed() const { return kShape.rows() > kRowsPerWarpgroup && mixed_; }
  __device__ void serve(Queue queue) { queue_ = queue; }

  __device__ int tiles(Span queries) const {
    if (kShape.rows() > kRowsPerWarpgroup && queue_ != kAll && queue_ != queue_of(queries))
      return 0;
    return ceil_div(rows(queries), kShape.rows());
  }
  __device__ int parts(Span queries, Span keys) const {
    return params_.kv_heads * splits(queries, keys);
  }
  __device__ int weight(Span keys) const { return ceil_div(keys.length, kShape.keys); }

  __device__ int splits(Span queries, Span keys) const {
    if (params_.partials.cuts == nullptr) return 1;
    const int steps = key_tiles(queries, keys);
    if (params_.batch_invariant) {
      if (queries.length > kInvariantQueries || queue_of(queries) == kWide) return 1;
      return min(ceil_div(steps, kInvariantRun / kShape.keys), kInvariantSplits);
    }
    // A partial result costs in proportion to its rows.
    const int tile_rows = min(rows(queries), kShape.rows());
    const int fine =
        __float2int_ru(fine_per_row_ * static_cast<float>(max(tile_rows, kRowsPerWarp)));
    return ceil_div(steps, max(min(fine, coarse_), max(shortest_run(tile_rows) / kShape.keys, 1)));
  }

 private:
  /// Runs may be this much longer than a share, rather than leave a few over for another wave.
  static constexpr float kSlack = 1.125F;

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

  /// Of the sequence's last query tile; at least 1.
  __device__ int key_tiles(Span queries, Span keys) const {
    const KeyRange seen = params_.visibility.band.seen_by_any(
        keys.length - min(queries.length, kShape.rows()), keys.length - 1, keys.length);
    // The width of `indices` follows the batch, so it may not decide an invariant result.
    const bool listed = params_.lists.keys != nullptr && !params_.batch_invariant;
    const int count = seen.end - seen.begin;
    return ceil_div(max(listed ? min(count, params_.lists.length) : count, 1), kShape.keys);
  }

  const Params& params_;
  int coarse_ = 1;  // Key tiles in a run.
  float fine_per_row_ = INFINITY;
  bool mixed_ = false;
  Queue queue_ = kAll;
};

/// Gives each split sequence its rows among the partial results, in the batch's order.
class PartialRows {
 public:
  /// For groups of 32 sequences in rising order. One that finds no room is not split.
  template <class Tiling>
  __device__ device::Cut cut(const Params& params, const Tiling& tiling,
                             const device::QueryTile& tile) {
    const int splits = tiling.splits(tile.queries, tile.keys);
    if (splits == 1) return {1, 0};
    const std::uint32_t too_many = params.partials.rows + 1;
    const auto wanted = [&](Span queries, int ways) -> std::uint32_t {
      return ways == 1
                 ? 0
                 : min(std::int64_t{queries.length} * params.heads * ways, std::int64_t{too_many});
    };
    while (tile.sequence >= group_ + kWarpSize) {
      group_ += kWarpSize;
      std::uint32_t own = 0;
      if (const int sequence = group_ + lane_index(); sequence < params.batch.size) {
        const Span queries = params.batch.queries.span(sequence);
        own = wanted(queries, tiling.splits(queries, params.batch.keys.span(sequence)));
      }
      std::uint32_t through = own;
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        const std::uint32_t before = __shfl_up_sync(kWholeWarp, through, step);
        if (lane_index() >= step) through += before;
      }
      first_ = taken_ + through - own;
      taken_ = min(taken_ + __shfl_sync(kWholeWarp, through, kWarpSize - 1), too_many);
    }
    const std::uint32_t first = __shfl_sync(kWholeWarp, first_, tile.sequence - group_);
    if (first + wanted(tile.queries, splits) >= too_many) return {1, 0};
    return {splits, static_cast<int>(first)};
  }

 private:
  int group_ = -kWarpSize;
  std::uint32_t taken_ = 0;
  std::uint32_t first_ = 0;  // Of this lane's sequence.
};

}  // namespace regard::hopper
