// A block's item and its planner, kept in shared memory since the products need every register.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/tiles.hpp"
#include "gpu/attention/key_tiles.cuh"
#include "gpu/schedule/planners.cuh"

namespace regard::cuda {

using namespace gpu;

/// An item, and where its keys and values lie: dense, ragged, paged or gathered.
struct PlacedWork : Work {
  const int* list;
  const std::byte* table_row;
  const std::byte* k;
  const std::byte* v;  // From `first_channel` on.

  template <Tile kTile>
  __device__ KeyPlace locate(const Job& job, int place) const {
    if (!kTile.support.has(Feature::sparse))
      return job.pages.locate(table_row, key_at<kTile>(nullptr, place));
    return job.pages.locate(table_row, KeyLists::within(key_at<kTile>(list, place), keys));
  }
};

/// All but `work` is called by the block's first warp.
template <Tile kTile>
class WorkSource {
 public:
  __device__ void start(const Job& job) {
    if (job.prepared<kTile>()) return keep({}, blockIdx.x);
    const auto planner = Planner::start(Splitter<kTile>::of(job));
    if (job.partials.cuts != nullptr && blockIdx.x == job.blocks - 1) planner.record(job);
    keep(planner, blockIdx.x);
  }

  __device__ void advance(const Job& job, bool first) {
    if (!kLooksAhead || first || !brief()) find(job, first);
    if constexpr (kLooksAhead) {
      __syncwarp();
      const auto words = [](PlacedWork& work) { return reinterpret_cast<std::uint32_t*>(&work); };
      static_assert(sizeof(PlacedWork) <= 4 * kWarpSize);
      if (const int lane = lane_index_here(); 4 * lane < sizeof(PlacedWork))
        words(works_[0])[lane] = words(found())[lane];
    }
  }

  /// While an item's first loads are under way. After a long one, the ticket should go to a block
  /// that is free.
  __device__ void look_ahead(const Job& job) {
    if (kLooksAhead && brief()) find(job, false);
  }

  __device__ const PlacedWork& work() const { return works_[0]; }

 private:
  using Planner = BatchPlanner<kTile>;

  /// Other tiles lack the registers.
  static constexpr bool kLooksAhead =
      !kTile.scheduled && (kTile.blocks_per_sm < 4 || kTile.head_size <= 64);

  __device__ bool brief() const {
    constexpr int kMostKeys = 256;
    return warp_uniform(work().key_tiles) <= kMostKeys / kTile.keys;
  }

  __device__ PlacedWork& found() { return works_[kLooksAhead]; }

  __device__ void find(const Job& job, bool first) {
    TicketQueue tickets(job.counter, ticket_, job.blocks);
    if (!first) tickets.draw();
    Planner planner{common_, own_[lane_index_here()]};
    const std::uint32_t ticket = tickets.ticket();
    const Item<kTile> item = job.prepared<kTile>() ? PreparedPlanner<kTile>(job).find(job, ticket)
                                                   : planner.find(job, ticket);
    keep(planner, ticket);
    if (!item) tickets.leave(job.blocks);
    if (lane_index_here() == 0) {
      found().key_tiles = 0;
      if (item) place(job, item.work(job));
    }
    if (item) skip_hidden_tiles<kTile>(job, found());
  }

  __device__ void place(const Job& job, const Work& work) {
    found() = {work, work.key_list<kTile>(job), job.pages.table.at(work.sequence),
               work.base(job, job.k),
               work.base(job, job.v) + work.first_channel * job.v.strides[3]};
  }

  __device__ void keep(const Planner& planner, std::uint32_t ticket) {
    __syncwarp();
    own_[lane_index_here()] = planner.own;
    if (lane_index_here() == 0) common_ = planner.common, ticket_ = ticket;
    __syncwarp();
  }

  typename Planner::Own own_[kWarpSize];
  typename Planner::Common common_;
  std::uint32_t ticket_;
  PlacedWork works_[1 + kLooksAhead];
};

}  // namespace regard::cuda
