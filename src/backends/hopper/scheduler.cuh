// The warp that draws packed tiles from the schedule, and announces them to its block or pair.
#pragma once

#include <cstdint>

#include "backends/hopper/loader.cuh"
#include "backends/hopper/planners.cuh"
#include "backends/hopper/storage.cuh"

namespace regard::hopper {

template <TileShape kShape>
class Scheduler {
 public:
  using Shared = PackedStorage<kShape>;
  using Tiling = PackedTiling<kShape>;

  __device__ Scheduler(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    if constexpr (kShape.thin()) {
      run_thin();
    } else if (Team<kShape>(params_).rank() == 0) {
      run_wide();
    }
    gpu::TicketQueue(params_.counter).leave();
    gpu::copy_async_wait_all();
  }

 private:
  __device__ Tiling read_batch() {
    params_.batch.warm(0, gpu::shared_address(&shared_.discarded));
    return Tiling(params_);
  }

  /// In a mixed batch, half of the blocks begin on the wide sequences and half on the thin ones,
  /// so that the tensor cores and the memory are busy at once. Each then helps the other half.
  __device__ void run_wide() {
    const Team<kShape> team(params_);
    Tiling tiling = read_batch();
    const int own = static_cast<int>(team.index() % 2);
    if (tiling.mixed() && params_.counter != nullptr) tiling.serve(own);
#pragma unroll 1
    for (;; tiling.serve(own ^ 1)) {
      const int which = tiling.queue();
      const bool all = which == Tiling::kAll;
      gpu::TicketQueue queue(params_.counter, all ? 0 : which,
                             all ? team.count() : (team.count() + 1 - which) / 2,
                             all ? team.index() : team.index() / 2);
      if (which == (own ^ 1)) queue.draw();
      BatchPlanner<kShape> planner(params_, tiling);
      serve(planner, queue);
      if (which != own) break;
    }
    announce_end();
    if (params_.partials.cuts != nullptr && team.index() == 0)
      BatchPlanner<kShape>(params_, tiling).record();
  }

  /// To join its own results, the grid draws even its first tickets, and settles them at the end.
  __device__ void run_thin() {
    gpu::TicketQueue queue(params_.counter, 0, params_.joins ? 0 : gridDim.x, blockIdx.x);
    if (params_.joins) queue.draw();
    if (params_.fixed_splits != 0) {
      FixedPlanner<kShape> planner(params_);
      serve_thin(planner, queue, planner.splits_any());
    } else {
      const Tiling tiling = read_batch();
      BatchPlanner<kShape> planner(params_, tiling);
      serve_thin(planner, queue, tiling.splits_any());
    }
  }

  /// Every block that joins records the same cuts, so that it can prepare before the others finish.
  template <class Planner>
  __device__ void serve_thin(Planner& planner, gpu::TicketQueue& queue, bool splits_any) {
    const unsigned tickets = serve(planner, queue);
    const bool joins = params_.joins && splits_any;
    if (lane_index() == 0) shared_.joins = joins;
    announce_end();
    const bool combined = !params_.joins && params_.partials.cuts != nullptr;
    if (joins || (combined && blockIdx.x == 0)) planner.record();
    if (!joins) return;
    gpu::barrier_sync(kBlockDone, gpu::kWarpgroupSize + kWarpSize);
    queue.settle(tickets);
    shared_.grid_done.publish(0);
  }

  /// Returns the number of tickets that it took, the last of which was past the end.
  template <class Planner>
  __device__ unsigned serve(Planner& planner, gpu::TicketQueue& queue) {
    unsigned tickets = 1;
    gpu::Cut cut{};
    for (gpu::QueryTile tile; planner.find(queue.ticket(), tile, cut); ++tickets) {
      // A sequence with no queries, or a run of one that found no room.
      if (tile.part >= cut.splits * tile_heads<kShape>(params_)) {
        queue.draw();
        continue;
      }
      PackedWork& work = free_slot();
      if (lane_index() == 0) describe(work, tile, cut);
      announce(work);
      const bool brief = work.key_tiles <= kDrawAhead<kShape>;
      if (brief) queue.draw();
      if (item_ != 0) {
        for (const PackedWork& each : shared_.work[item_ % Shared::kWorkSlots])
          prefetch_queries(each);
      }
      shared_.demand.wait_full(item_++);
      if (!brief) queue.draw();
    }
    return tickets;
  }

  __device__ PackedWork& free_slot() {
    shared_.work_pipe.wait_empty(item_);
    return shared_.work[item_ % Shared::kWorkSlots][0];
  }

  __device__ void announce(const PackedWork& work) {
    if constexpr (kShape.kv_heads > 1) {
      if (lane_index() == 0) ++(shared_.work[item_ % Shared::kWorkSlots][1] = work).kv_head;
    }
    shared_.work_pipe.publish(item_);
    if (Team<kShape>(params_).paired) {
      gpu::send_to_block(1, reinterpret_cast<const std::uint32_t*>(&work), sizeof(work) / 4,
                         shared_.work_pipe.full(item_));
    }
  }

  __device__ void announce_end() {
    PackedWork& last = free_slot();
    if (lane_index() == 0) last.key_tiles = last.rows = 0;
    announce(last);
  }

  __device__ void describe(PackedWork& work, const gpu::QueryTile& tile, gpu::Cut cut) const {
    const int heads = tile_heads<kShape>(params_);
    const bool whole = cut.splits == 1;  // Then the divisions, which are slow, are not needed.
    work.sequence = tile.sequence;
    work.queries = tile.queries;
    work.keys = tile.keys;
    work.cut = cut;
    work.split = whole ? 0 : static_cast<int>(static_cast<unsigned>(tile.part) / heads);
    work.kv_head = (tile.part - work.split * heads) * kShape.kv_heads;
    const int tile_rows = Team<kShape>(params_).rows();
    work.first_row = tile.index * tile_rows;
    const gpu::Divisor& per_token = params_.rows_per_token;
    const int first = per_token.divide(work.first_row);
    KeyRange all{};
    if (params_.lists.keys != nullptr) {
      work.rows = min(first * per_token.value + params_.group - work.first_row, tile_rows);
      all.end = params_.lists.counts[work.listed_token(params_)];
    } else {
      work.rows = min(tile.queries.length * per_token.value - work.first_row, tile_rows);
      all = params_.visibility.seen_by_any(
          tile.sequence, work.position(first),
          work.position(per_token.divide(work.first_row + work.rows - 1)), tile.keys.length);
    }

    // Boxes must not straddle blocks, so tiles begin where a box does, unless one holds all keys.
    int origin = all.begin;
    if (params_.pages.table && params_.box_keys != 0) {
      const int aligned = all.begin & -params_.box_keys;
      if (all.end > aligned + params_.box_keys) origin = aligned;
    }
    // Runs are whole key tiles, so only the true ends need a mask.
    const unsigned tiles = ceil_div(max(all.end - origin, 0), kShape.keys);
    const unsigned each = whole ? tiles : tiles / cut.splits;
    const unsigned longer = tiles - each * cut.splits;
    const unsigned split = work.split;
    const int own = static_cast<int>(each + (split < longer ? 1 : 0));
    work.first_key = origin + static_cast<int>(split * each + min(split, longer)) * kShape.keys;
    work.run = {max(work.first_key, all.begin), min(work.first_key + own * kShape.keys, all.end)};
    work.key_tiles = max(own, 1);
  }

  __device__ void prefetch_queries(const PackedWork& work) const {
    const int row_bytes = params_.head_size * kElementBytes;
#pragma unroll 1
    for (int index = gpu::lane_index_here(); index < work.rows; index += kWarpSize) {
      const std::byte* row = work.query_row(params_, index);
      for (int byte = 0; byte < row_bytes; byte += kWideBytes) gpu::prefetch_to_l2(row + byte);
    }
    __syncwarp();
  }

  const Params& params_;
  Shared& shared_;
  std::uint32_t item_ = 0;  // Query tiles sent.
};

}  // namespace regard::hopper
