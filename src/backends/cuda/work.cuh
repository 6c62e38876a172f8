// Drawing a block's next item from the schedule.
#pragma once

#include "backends/cuda/params.cuh"
#include "gpu/schedule/schedule.cuh"

namespace regard::cuda {

/// A query tile is one item for each KV head, slice of the values and run of keys.
template <TileShape kShape>
struct Tiling {
  const Params& params;

  __device__ int tiles(Span queries) const {
    return ceil_div(queries.length * params.rows_per_token.value, kShape.rows());
  }
  __device__ int parts(Span queries, Span keys) const {
    return params.kv_heads * params.value_slices * params.splits(queries, keys);
  }
  __device__ int weight(Span keys) const { return ceil_div(keys.length, 64); }
};

/// Lives in shared memory, since the products need every register.
template <TileShape kShape>
class WorkSource {
 public:
  /// This and `advance` are called by the block's first warp.
  __device__ void start() {
    schedules_[lane_index()] = gpu::TileSchedule::start();
    ticket_ = blockIdx.x;
    __syncwarp();
  }

  __device__ void advance(const Params& params, bool first) {
    gpu::TicketQueue queue(params.counter, ticket_);
    if (!first) queue.draw();
    const std::uint32_t ticket = queue.ticket();
    gpu::TileSchedule schedule = schedules_[lane_index()];
    gpu::QueryTile tile;
    const bool found = schedule.find(params.batch, Tiling<kShape>{params}, ticket, tile);
    schedules_[lane_index()] = schedule;
    if (!found) queue.leave();
    if (lane_index() == 0) {
      ticket_ = ticket;
      work_ = found ? describe(params, tile) : Work{};
    }
  }

  __device__ const Work& work() const { return work_; }

 private:
  __device__ static Work describe(const Params& params, const gpu::QueryTile& tile) {
    const int after_head = tile.part / params.kv_heads;
    Work work{
        .real = true,
        .sequence = tile.sequence,
        .kv_head = tile.part % params.kv_heads,
        .first_channel = after_head % params.value_slices * kShape.value_size,
        .split = after_head / params.value_slices,
        .cut = {params.splits(tile.queries, tile.keys)},
        .first_row = tile.index * kShape.rows(),
        .queries = tile.queries,
        .keys = tile.keys,
    };
    const std::int64_t first_token =
        params.batch.queries.flat_token(tile.sequence, tile.queries.start);
    if (params.splitting.most > 1) {
      work.cut.first_row = static_cast<int>(first_token) * params.heads * params.splitting.most;
      if (tile.part == 0 && tile.index == 0) params.partials.cuts[tile.sequence] = work.cut;
    }
    work.table_row = params.pages.table.at(tile.sequence);
    work.k = params.pages.base(params.k, tile.sequence, tile.keys.start, work.kv_head);
    work.v = params.pages.base(params.v, tile.sequence, tile.keys.start, work.kv_head) +
             work.first_channel * params.v.strides[3];
    const int first = work.row(params, 0).query;
    const int last = min(work.row(params, kShape.rows() - 1).query, tile.queries.length - 1);
    KeyRange all{0, min(params.lists.length, tile.keys.length)};
    if (params.lists.keys != nullptr) {
      work.key_list = params.lists.of(first_token + first);
    } else {
      all = params.visibility.seen_by_any(tile.sequence, work.position(first), work.position(last),
                                          tile.keys.length);
    }
    // Runs are whole key tiles, so only the true end needs a mask.
    const std::int64_t tiles = ceil_div(max(all.end - all.begin, 0), kShape.keys);
    const auto boundary = [&](int split) {
      return all.begin + static_cast<int>(tiles * split / work.cut.splits) * kShape.keys;
    };
    work.columns = {boundary(work.split), min(boundary(work.split + 1), all.end)};
    return work;
  }

  gpu::TileSchedule schedules_[kWarpSize];
  std::uint32_t ticket_;
  Work work_;
};

}  // namespace regard::cuda
