// The warp that draws packed items, and announces them to its block or pair.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/hopper/storage.cuh"
#include "gpu/arch/wgmma.cuh"
#include "gpu/schedule/joining.cuh"
#include "gpu/schedule/planners.cuh"

namespace regard::hopper {

/// The consumers and the scheduler.
template <class Shared>
__device__ void meet_when_done() {
  barrier_sync(kBlockDone, (Shared::kConsumerWarps + 1) * kWarpSize);
}

template <TileShape kShape>
class Scheduler {
 public:
  using Shared = SharedStorage<kShape>;

  __device__ Scheduler(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    if constexpr (kShape.thin()) {
      run_thin();
    } else if (TeamOf<kShape>(params_).rank() == 0) {
      run_wide();
    }
    TicketQueue(params_.counter).leave();
    copy_async_wait_all();
  }

 private:
  using Planner = BatchPlanner<kTileOf<kShape>>;
  static constexpr bool kResolved = kTileOf<kShape>.resolved;
  using Prepared = std::conditional_t<kResolved, ResolvedPlanner<kTileOf<kShape>>,
                                      PreparedPlanner<kTileOf<kShape>>>;

  __device__ auto read_batch() {
    params_.batch.warm(0, shared_address(&shared_.discarded));
    return Splitter<kTileOf<kShape>>::of(params_);
  }

  __device__ void run_wide() {
    if (params_.prepared<kTileOf<kShape>>()) {
      serve_wide(Prepared(params_).mixed(),
                 [this](Intake queue) { return Prepared(params_, queue); });
      return;
    }
    const auto splitter = read_batch();
    serve_wide(splitter.mixed, [&](Intake queue) { return Planner::start(splitter, queue); });
    if (params_.partials.cuts != nullptr && blockIdx.x == 0)
      Planner::start(splitter).record(params_);
  }

  template <class PlannerFor>
  __device__ void serve_wide(bool mixed, PlannerFor planner_for) {
    serve_queues<kTileOf<kShape>>(params_, mixed, [&](Intake queue, TicketQueue& tickets) {
      auto planner = planner_for(queue);
      serve(planner, tickets);
    });
    announce_end();
  }

  /// To join its own results, the grid draws even its first tickets, and settles them at the end.
  __device__ void run_thin() {
    TicketQueue tickets(params_.counter, blockIdx.x, params_.joins ? 0 : gridDim.x);
    if (params_.joins) tickets.draw();
    if (params_.prepared<kTileOf<kShape>>()) {
      serve_thin(Prepared(params_), tickets);
    } else if (params_.fixed_splits != 0) {
      serve_thin(FixedPlanner<kTileOf<kShape>>(params_), tickets);
    } else {
      serve_thin(Planner::start(read_batch()), tickets);
    }
  }

  /// Every block that joins records the same cuts, so that it can prepare before the others finish.
  template <class AnyPlanner>
  __device__ void serve_thin(AnyPlanner planner, TicketQueue& tickets) {
    const unsigned drawn = serve(planner, tickets);
    const bool joins = params_.joins && planner.splits_any();
    if (lane_index() == 0) shared_.joins = joins;
    announce_end();
    const bool joined_apart = !params_.joins && params_.partials.cuts != nullptr;
    if (joins || (joined_apart && blockIdx.x == 0)) planner.record(params_);
    if (!joins) return;
    meet_when_done<Shared>();
    tickets.settle(drawn);
    shared_.grid_done.publish(0);
  }

  /// Returns the number of tickets that it took, the last of which was past the end.
  template <class AnyPlanner>
  __device__ unsigned serve(AnyPlanner& planner, TicketQueue& tickets) {
    unsigned drawn = 1;
    for (; const auto item = planner.find(params_, tickets.ticket()); ++drawn) {
      if (item.idle()) {
        tickets.draw();
        continue;
      }
      Work& work = free_slot();
      if (lane_index() == 0) work = item.work(params_);
      skip_hidden_tiles<kTileOf<kShape>>(params_, work);
      announce(work);
      const bool brief = work.key_tiles <= kDrawAhead<kShape>;
      if (brief) tickets.draw();
      if (item_ != 0) {
        for (const Work& each : shared_.work[item_ % Shared::kWorkSlots]) prefetch_queries(each);
      }
      shared_.demand.wait_full(item_++);
      if (!brief) tickets.draw();
    }
    return drawn;
  }

  __device__ Work& free_slot() {
    shared_.work_pipe.wait_empty(item_);
    return shared_.work[item_ % Shared::kWorkSlots][0];
  }

  __device__ void announce(Work& work) {
    if constexpr (kShape.kv_heads > 1) {
      if (lane_index() == 0) {
        Work& second = shared_.work[item_ % Shared::kWorkSlots][1] = work;
        second.kv_head += 1;
        second.head += params_.group;
      }
    }
    shared_.work_pipe.publish(item_);
    if (TeamOf<kShape>(params_).paired) {
      send_to_block(1, reinterpret_cast<std::uint32_t*>(&work), sizeof(work) / 4,
                    shared_.work_pipe.full(item_));
    }
  }

  __device__ void announce_end() {
    Work& last = free_slot();
    if (lane_index() == 0) last.key_tiles = last.rows = 0;
    announce(last);
  }

  __device__ void prefetch_queries(const Work& work) const {
    const int row_bytes = params_.head_size * kElementBytes;
#pragma unroll 1
    for (int index = lane_index_here(); index < work.rows; index += kWarpSize) {
      const std::byte* row = work.address<kTileOf<kShape>>(params_, params_.q, index);
      for (int byte = 0; byte < row_bytes; byte += kWideBytes) prefetch_to_l2(row + byte);
    }
    __syncwarp();
  }

  const Params& params_;
  Shared& shared_;
  std::uint32_t item_ = 0;  // Items sent.
};

/// Called by each consumer warp of a thin tile, once the work has ended.
template <class Shared>
__device__ void join_own_results(const Params& params, Shared& shared, int warp) {
  if (!shared.joins) return;
  meet_when_done<Shared>();  // The scheduler now settles its tickets.
  join_batch(params, warp * gridDim.x + blockIdx.x, gridDim.x * Shared::kConsumerWarps,
             [&] { shared.grid_done.wait_full(0); });
}

}  // namespace regard::hopper
