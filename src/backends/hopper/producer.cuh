// The one warp that both draws plain items and has the copy engine load them. A second, as packed
// tiles have, would leave the tiles of one warpgroup too few registers.
#pragma once

#include <cstdint>

#include "backends/hopper/storage.cuh"
#include "gpu/schedule/planners.cuh"

namespace regard::hopper {

template <TileShape kShape>
class Producer {
 public:
  using Shared = PlainStorage<kShape>;

  __device__ Producer(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    // Late enough that the ticket goes to a block about to be free, early enough not to be awaited.
    constexpr int kDrawAhead = 3;
    TicketQueue tickets(params_.counter);
    auto planner = BatchPlanner<kTileOf<kShape>>::start({});
    while (const auto item = planner.find(params_, tickets.ticket())) {
      Work work = item.work(params_);
      skip_hidden_tiles<kTileOf<kShape>>(params_, work);
      if (work.key_tiles <= kDrawAhead) tickets.draw();
      send_queries(work);
      if (work.key_tiles <= kDrawAhead) warm_lengths(work.sequence);
      RowBox keys{kShape.keys, max(work.run.end - work.first_key, 0),
                  work.keys.start + work.first_key, work.kv_head, work.sequence};
#pragma unroll 1
      for (int left = work.key_tiles; left > 0; --left) {
        send_keys_and_values(keys);
        const int step = kShape.masks ? step_from(keys) : kShape.keys;
        keys.token += step;
        keys.count -= step;
        if (left == kDrawAhead + 1) tickets.draw();
      }
    }
    send_queries({.key_tiles = 0});
    tickets.leave();
    copy_async_wait_all();
  }

 private:
  /// To the next tile that is seen. The item is read back, since the registers are few.
  __device__ int step_from(const RowBox& keys) const {
    const Work& work = shared_.work[(item_ - 1) % Shared::kWorkSlots];
    const int key = keys.token - work.keys.start;
    return seen_tile<kTileOf<kShape>>(params_, work, key + kShape.keys).first_key - key;
  }

  /// Brings the lengths of the sequences after `sequence` into L1. With short sequences nearly
  /// every ticket moves the planner on to new ones, and a trip to a busy L2 takes as long as an
  /// item.
  __device__ void warm_lengths(int sequence) {
    params_.batch.warm(sequence + BatchSpans::kPerSector,
                       shared_address(&shared_.discarded[lane_index()]));
  }

  /// Queries or keys: the wide panels, then the narrow one.
  __device__ void load_panels(const void* tile, const PanelMaps& maps, const RowBox& box,
                              const Array& array, Mbarrier* barrier) const {
    SharedAddress to = shared_address(tile);
    TensorCoordinates at = box.in(params_, array);
#pragma unroll
    for (int panel = 0; panel < kShape.wide_panels(); ++panel) {
      tma_load(to, maps.wide, at, barrier);
      to += box.box_rows * kWideBytes;
      at.x0 += kWideChannels;
    }
    if constexpr (kShape.narrow_panel() != 0) tma_load(to, maps.narrow, at, barrier);
  }

  __device__ void send_queries(const Work& work) {
    auto& pipe = shared_.query_pipe;
    pipe.wait_empty(item_);
    if (elect_one()) {
      shared_.work[item_ % Shared::kWorkSlots] = work;
      Mbarrier* barrier = pipe.expect(item_, work.key_tiles == 0 ? 0 : Shared::kQueryBytes);
      if (work.key_tiles != 0) {
        const RowBox box{kShape.rows(), work.rows, work.queries.start + work.first_row, work.head,
                         work.sequence};
        load_panels(&shared_.queries[pipe.stage(item_)], params_.maps.queries, box, params_.q,
                    barrier);
      }
    }
    if constexpr (kShape.masks) __syncwarp();
    ++item_;
  }

  __device__ void send_keys_and_values(const RowBox& box) {
    const int stage = shared_.key_pipe.stage(step_);
    Mbarrier* barrier = shared_.key_pipe.acquire(step_, Shared::kKeyBytes);
    if (elect_one()) load_panels(&shared_.keys[stage], params_.maps.keys, box, params_.k, barrier);
    barrier = shared_.value_pipe.acquire(step_, Shared::kValueBytes);
    if (elect_one()) {
      TensorCoordinates at = box.in(params_, params_.v);
#pragma unroll
      for (int panel = 0; panel < kShape.value_panels(); ++panel, at.x0 += kShape.value_panel) {
        tma_load(shared_address(&shared_.values[stage]) + panel * Shared::kValuePanelBytes,
                 params_.maps.values, at, barrier);
      }
    }
    ++step_;
  }

  const Params& params_;
  Shared& shared_;
  std::uint32_t item_ = 0;  // Items sent.
  std::uint32_t step_ = 0;  // Key tiles sent.
};

}  // namespace regard::hopper
