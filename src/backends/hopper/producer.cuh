// The warp that draws plain tiles from the schedule and has the copy engine load them.
#pragma once

#include <cstdint>

#include "backends/hopper/storage.cuh"
#include "gpu/schedule/schedule.cuh"

namespace regard::hopper {

/// Loads queries or keys: the wide panels, then the narrow one.
template <TileShape kShape>
__device__ void load_panels(SharedAddress to, const PanelMaps& maps, int rows,
                            gpu::TensorCoordinates at, SharedAddress barrier) {
#pragma unroll
  for (int panel = 0; panel < kShape.wide_panels(); ++panel) {
    gpu::tma_load(to, maps.wide, at, barrier);
    to += rows * kWideBytes;
    at.x0 += kWideChannels;
  }
  if constexpr (kShape.narrow_panel() != 0) gpu::tma_load(to, maps.narrow, at, barrier);
}

/// The key loader for dense and ragged layouts, where a sequence's keys are consecutive tokens.
/// It reads no key outside `range`.
template <TileShape kShape>
class ConsecutiveKeys {
 public:
  __device__ ConsecutiveKeys(const Params& params, const gpu::QueryTile& tile, gpu::KeyRange range)
      : params_(params),
        box_{kShape.keys, max(range.end - range.begin, 0), tile.keys.start + range.begin,
             tile.part / params.group, tile.sequence} {}

  __device__ void load_keys(SharedAddress to, SharedAddress barrier) const {
    if (!gpu::elect_one()) return;
    load_panels<kShape>(to, params_.maps.keys, kShape.keys, box_.in(params_, params_.k), barrier);
  }

  __device__ void load_values(SharedAddress to, SharedAddress barrier) const {
    if (!gpu::elect_one()) return;
    gpu::TensorCoordinates at = box_.in(params_, params_.v);
#pragma unroll
    for (int panel = 0; panel < kShape.value_panels(); ++panel, at.x0 += kShape.value_panel) {
      gpu::tma_load(to + panel * PlainStorage<kShape>::kValuePanelBytes, params_.maps.values, at,
                    barrier);
    }
  }

  __device__ void advance() {
    box_.token += kShape.keys;
    box_.count -= kShape.keys;
  }

 private:
  const Params& params_;
  RowBox box_;
};

/// For the schedule: a query tile is one item for each head.
template <TileShape kShape>
struct TilePerHead {
  int heads;

  __device__ int tiles(gpu::Span queries) const {
    return gpu::ceil_div(queries.length, kShape.rows());
  }
  __device__ int parts(gpu::Span /*queries*/, gpu::Span /*keys*/) const { return heads; }
  __device__ int weight(gpu::Span keys) const { return gpu::ceil_div(keys.length, kShape.keys); }
};

template <TileShape kShape>
class Producer {
 public:
  using Shared = PlainStorage<kShape>;

  __device__ Producer(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    // Late enough that the ticket goes to a block about to be free, early enough not to be awaited.
    constexpr int kDrawAhead = 3;
    gpu::TicketQueue queue(params_.counter);
    gpu::TileSchedule schedule = gpu::TileSchedule::start();
    const TilePerHead<kShape> tiling{params_.heads};
    for (gpu::QueryTile tile; schedule.find(params_.batch, tiling, queue.ticket(), tile);) {
      const int first_row = tile.index * kShape.rows();
      const int rows = tile.queries.length - first_row;
      const int position = tile.keys.length - rows;
      const gpu::KeyRange range = params_.visibility.band.seen_by_any(
          position, position + min(rows, kShape.rows()) - 1, tile.keys.length);
      const int key_tiles = max((range.end - range.begin + kShape.keys - 1) / kShape.keys, 1);
      if (key_tiles <= kDrawAhead) queue.draw();
      send_queries({key_tiles, rows, position, range.begin, tile.keys.length, tile.sequence,
                    tile.queries.start + first_row, tile.part});
      if (key_tiles <= kDrawAhead) warm_lengths(tile.sequence);
      ConsecutiveKeys<kShape> loader(params_, tile, range);
#pragma unroll 1
      for (int left = key_tiles; left > 0; --left) {
        send_keys_and_values(loader);
        loader.advance();
        if (left == kDrawAhead + 1) queue.draw();
      }
    }
    send_queries({.key_tiles = 0});
    queue.leave();
    gpu::copy_async_wait_all();
  }

 private:
  /// Brings the lengths of the sequences after `sequence` into L1. With short sequences nearly
  /// every ticket moves the schedule on to new ones, and a trip to a busy L2 takes as long as a
  /// tile.
  __device__ void warm_lengths(int sequence) {
    params_.batch.warm(sequence + gpu::BatchSpans::kPerSector,
                       gpu::shared_address(&shared_.discarded[lane_index()]));
  }

  __device__ void send_queries(const Work& work) {
    auto& pipe = shared_.query_pipe;
    pipe.wait_empty(item_);
    if (gpu::elect_one()) {
      shared_.work[item_ % Shared::kWorkSlots] = work;
      const SharedAddress barrier =
          pipe.expect(item_, work.key_tiles == 0 ? 0 : Shared::kQueryBytes);
      if (work.key_tiles != 0) {
        const RowBox box{kShape.rows(), work.rows, work.token, work.head, work.sequence};
        load_panels<kShape>(gpu::shared_address(&shared_.queries[pipe.stage(item_)]),
                            params_.maps.queries, kShape.rows(), box.in(params_, params_.q),
                            barrier);
      }
    }
    ++item_;
  }

  __device__ void send_keys_and_values(const ConsecutiveKeys<kShape>& loader) {
    const int stage = shared_.key_pipe.stage(step_);
    loader.load_keys(gpu::shared_address(&shared_.keys[stage]),
                     shared_.key_pipe.acquire(step_, Shared::kKeyBytes));
    loader.load_values(gpu::shared_address(&shared_.values[stage]),
                       shared_.value_pipe.acquire(step_, Shared::kValueBytes));
    ++step_;
  }

  const Params& params_;
  Shared& shared_;
  std::uint32_t item_ = 0;  // Query tiles sent.
  std::uint32_t step_ = 0;  // Key tiles sent.
};

}  // namespace regard::hopper
