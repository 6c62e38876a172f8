// From a ticket to a packed tile and the cut of its sequence's keys. All is called by whole warps.
#pragma once

#include <cstdint>

#include "backends/hopper/splitting.cuh"

namespace regard::hopper {

/// For any batch. Split sequences get their rows among the partial results in the batch's order,
/// and one that finds no room is not split.
template <TileShape kShape>
class BatchPlanner {
 public:
  __device__ BatchPlanner(const Params& params, const PackedTiling<kShape>& tiling)
      : params_(params), tiling_(tiling) {}

  /// For rising tickets. False past the last.
  __device__ bool find(std::uint32_t ticket, gpu::QueryTile& tile, gpu::Cut& cut) {
    if (!schedule_.find(params_.batch, tiling_, ticket, tile)) return false;
    cut = {1, 0};
    if (!tiling_.splits_any()) return true;
    while (tile.sequence >= group_ + kWarpSize) cut_next_group();
    cut = {__shfl_sync(kWholeWarp, own_.splits, tile.sequence - group_),
           __shfl_sync(kWholeWarp, own_.first_row, tile.sequence - group_)};
    return true;
  }

  /// Writes down every sequence's cut, for the joining.
  __device__ void record() {
    group_ = -kWarpSize;
    taken_ = 0;
#pragma unroll 1
    while (group_ + kWarpSize < params_.batch.size) {
      cut_next_group();
      if (group_ + lane_index() < params_.batch.size)
        params_.partials.cuts[group_ + lane_index()] = own_;
    }
    __syncwarp();
  }

 private:
  __device__ void cut_next_group() {
    group_ += kWarpSize;
    const std::uint32_t too_many = params_.partials.rows + 1;
    int splits = 1;
    std::uint32_t wanted = 0;
    if (const int sequence = group_ + gpu::lane_index_here(); sequence < params_.batch.size) {
      const Span queries = params_.batch.queries.span(sequence);
      splits = tiling_.splits(queries, params_.batch.keys.span(sequence));
      const std::int64_t rows = std::int64_t{queries.length} * params_.heads * splits;
      if (splits > 1) wanted = min(rows, std::int64_t{too_many});
    }
    const std::uint32_t through = taken_ + gpu::warp_running_sum(wanted);
    own_ = wanted != 0 && through < too_many ? gpu::Cut{splits, static_cast<int>(through - wanted)}
                                             : gpu::Cut{1, 0};
    taken_ = min(__shfl_sync(kWholeWarp, through, kWarpSize - 1), too_many);
  }

  const Params& params_;
  const PackedTiling<kShape>& tiling_;
  gpu::TileSchedule schedule_ = gpu::TileSchedule::start();
  int group_ = -kWarpSize;  // The first of the 32 sequences that are cut.
  std::uint32_t taken_ = 0;
  gpu::Cut own_{};  // Of this lane's sequence.
};

/// For a step whose sequences each fit one tile, and that is not split or has only one sequence.
/// It reads one length where the other walks the batch three times, which is microseconds sooner.
template <TileShape kShape>
class FixedPlanner {
 public:
  __device__ explicit FixedPlanner(const Params& params) : params_(params) {
    if (params.fixed_splits == 1) return;
    read_lengths(0);
    const int shortest = shortest_run(queries_.length * params.rows_per_token.value) / kShape.keys;
    splits_ = min(params.fixed_splits,
                  ceil_div(most_key_tiles<kShape>(params, queries_, keys_), max(shortest, 1)));
  }

  __device__ bool splits_any() const { return splits_ > 1; }

  __device__ bool find(std::uint32_t ticket, gpu::QueryTile& tile, gpu::Cut& cut) {
    const unsigned parts = tile_heads<kShape>(params_) * splits_;
    if (ticket >= params_.batch.size * parts) return false;
    int sequence = 0;
    if (params_.fixed_splits == 1) {
      sequence = static_cast<int>(ticket / parts);
      read_lengths(sequence);
    }
    tile = {sequence, static_cast<int>(ticket - sequence * parts), 0, queries_, keys_};
    cut = {queries_.length == 0 ? 0 : splits_, 0};
    return true;
  }

  __device__ void record() const {
    if (lane_index() == 0) params_.partials.cuts[0] = {splits_, 0};
    __syncwarp();
  }

 private:
  __device__ void read_lengths(int sequence) {
    queries_ = params_.batch.queries.span(sequence);
    keys_ = params_.batch.keys.span(sequence);
  }

  const Params& params_;
  Span queries_;
  Span keys_;
  int splits_ = 1;
};

}  // namespace regard::hopper
