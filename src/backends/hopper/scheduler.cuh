// The warp that draws packed tiles from the schedule, announces them and loads their queries.
#pragma once

#include <cstdint>

#include "backends/hopper/gather.cuh"
#include "backends/hopper/loader.cuh"
#include "backends/hopper/splitting.cuh"
#include "backends/hopper/storage.cuh"

namespace regard::hopper {

template <TileShape kShape>
class Scheduler {
 public:
  using Shared = PackedStorage<kShape>;
  using Tiling = PackedTiling<kShape>;

  __device__ Scheduler(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  /// In a mixed batch, half of the blocks begin on the wide sequences and half on the thin ones,
  /// so that the tensor cores and the memory are busy at once. Each then helps the other half.
  __device__ void run() {
    params_.batch.warm(0, device::shared_address(&shared_.discarded));
    Tiling tiling(params_);
    const unsigned queues = tiling.mixed() && params_.counter != nullptr ? 2 : 1;
#pragma unroll 1
    for (unsigned pass = 0; pass < queues; ++pass) {
      const unsigned which = (blockIdx.x + pass) & (queues - 1);
      if (queues == 2) tiling.serve(which == 0 ? Tiling::kWide : Tiling::kThin);
      device::TicketQueue queue(params_.counter, static_cast<int>(which),
                                queues == 1 ? gridDim.x : (gridDim.x + 1 - which) / 2,
                                blockIdx.x >> (queues - 1));
      if (pass != 0) queue.draw();
      serve(tiling, queue);
    }
    PackedWork& last = shared_.work[item_ % Shared::kWorkSlots];
    last.key_tiles = last.rows = 0;
    shared_.work_pipe.publish(item_);
    device::TicketQueue(params_.counter).leave();
    shared_.query_pipe.wait_empty(item_);
    shared_.query_pipe.publish(item_);
    device::copy_async_wait_all();
  }

 private:
  __device__ void serve(const Tiling& tiling, device::TicketQueue& queue) {
    device::TileSchedule schedule = device::TileSchedule::start();
    PartialRows partial_rows;
    for (device::QueryTile tile; schedule.find(params_.batch, tiling, queue.ticket(), tile);) {
      PackedWork& work = shared_.work[item_ % Shared::kWorkSlots];
      const device::Cut cut = partial_rows.cut(params_, tiling, tile);
      if (tile.part >= cut.splits * params_.kv_heads) {  // A run of a sequence that found no room.
        queue.draw();
        continue;
      }
      if (lane_index() == 0) describe(work, tile, cut);
      shared_.work_pipe.publish(item_);
      const bool brief = work.key_tiles <= kDrawAhead<kShape>;
      if (brief) queue.draw();
      send_queries(work);
      shared_.work_pipe.wait_empty(++item_);
      if (!brief) queue.draw();
    }
  }

  __device__ void describe(PackedWork& work, const device::QueryTile& tile, device::Cut cut) const {
    if (params_.partials.cuts != nullptr && tile.part == 0 && tile.index == 0)
      params_.partials.cuts[tile.sequence] = cut;
    work.sequence = tile.sequence;
    work.queries = tile.queries;
    work.keys = tile.keys;
    work.cut = cut;
    work.split = static_cast<int>(static_cast<unsigned>(tile.part) / params_.kv_heads);
    work.kv_head = tile.part - work.split * params_.kv_heads;
    work.first_row = tile.index * kShape.rows();
    const device::Divisor& per_token = params_.rows_per_token;
    const int first = per_token.divide(work.first_row);
    KeyRange all{};
    if (params_.lists.keys != nullptr) {
      work.rows = min(first * per_token.value + params_.group - work.first_row, kShape.rows());
      all.end = params_.lists.counts[work.listed_token(params_)];
    } else {
      work.rows = min(tile.queries.length * per_token.value - work.first_row, kShape.rows());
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
    const unsigned each = tiles / cut.splits;
    const unsigned longer = tiles - each * cut.splits;
    const unsigned split = work.split;
    const int own = static_cast<int>(each + (split < longer ? 1 : 0));
    work.first_key = origin + static_cast<int>(split * each + min(split, longer)) * kShape.keys;
    work.run = {max(work.first_key, all.begin), min(work.first_key + own * kShape.keys, all.end)};
    work.key_tiles = max(own, 1);
  }

  /// Warps without a real row leave their scores alone, so their queries are not written.
  __device__ void send_queries(const PackedWork& work) {
    auto& pipe = shared_.query_pipe;
    const int rows = round_up(work.rows, kRowsPerWarp);
    const int row_bytes = params_.head_size * kElementBytes;
    const auto own_row = [&](int first) -> const std::byte* {
      const Row row = work.row(params_, first + lane_index());
      const std::byte* address =
          params_.q.at(work.sequence, work.queries.start + row.query, row.head);
      return first + lane_index() < work.rows ? address : nullptr;
    };
    if (kShape.query_stages == 1 && item_ != 0) {  // The consumers will be waiting for this load.
#pragma unroll 1
      for (int first = 0; first < rows; first += kWarpSize) {
        const std::byte* row = own_row(first);
        for (int byte = 0; row != nullptr && byte < row_bytes; byte += kWideBytes)
          device::prefetch_to_l2(row + byte);
        __syncwarp();
      }
    }
    pipe.wait_empty(item_);
    const SharedAddress to = device::shared_address(&shared_.queries[pipe.stage(item_)]);
#pragma unroll 1
    for (int first = 0; first < rows; first += kWarpSize) {
      gather_rows<kShape.wide_panels(), kShape.rows() * kWideBytes>(
          to + first * kWideBytes, own_row(first), min(rows - first, kWarpSize), row_bytes);
    }
    pipe.publish_copies(item_);
  }

  const Params& params_;
  Shared& shared_;
  std::uint32_t item_ = 0;  // Query tiles sent.
};

}  // namespace regard::hopper
