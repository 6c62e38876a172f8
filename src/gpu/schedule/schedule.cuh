// Dealing a batch's query tiles to a persistent grid, from the lengths as they are at run time.
#pragma once

#include <bit>
#include <cstdint>

#include "gpu/arch/ptx.cuh"
#include "gpu/attention/sequences.cuh"
#include "gpu/host/tickets.hpp"

namespace regard::gpu {

/// One item of work: some consecutive queries of one sequence, and one part, such as a head.
struct QueryTile {
  int sequence;
  int part;
  int index;     // Among the sequence's tiles.
  Span queries;  // The whole sequence's.
  Span keys;
};

/// Hands out the numbers 0, 1, 2, ... once each over the grid; called by one whole warp a block.
/// A block's first is its own index. Without a counter, blocks take turns in a fixed order.
class TicketQueue {
 public:
  __device__ explicit TicketQueue(TicketCounter* counter, std::uint32_t ticket = blockIdx.x)
      : counter_(counter), next_(ticket), given_(gridDim.x) {}

  /// One of a counter's two queues, whose first `given` tickets are known without drawing.
  __device__ TicketQueue(TicketCounter* counter, int queue, std::uint32_t given,
                         std::uint32_t ticket)
      : counter_(counter), queue_(queue), next_(ticket), given_(given) {}

  /// Starts fetching the next ticket, so that the round trip hides behind other work.
  __device__ void draw() {
    if (counter_ == nullptr) {
      next_ += given_;
    } else if (lane_index() == 0) {
      next_ = given_ + atomicAdd(&counter_->drawn[queue_], 1U);
    }
  }

  __device__ std::uint32_t ticket() const { return __shfl_sync(kWholeWarp, next_, 0); }

  /// For a grid that was given no tickets. A block calls it with the number that it drew, once
  /// it has finished them and seen that none is left; it returns when all blocks' work is visible.
  /// A block that has not started holds no ticket, so this never waits for one to find an SM.
  __device__ void settle(unsigned tickets) const {
    if (lane_index() == 0) {
      add_releasing(&counter_->settled, tickets);
      TicketCounter now;
      do {
        now = std::bit_cast<TicketCounter>(load_acquiring(counter_));
      } while (now.settled != now.drawn[0]);
    }
    __syncwarp();
  }

  /// The last block to leave resets the counter for the stream's next launch.
  __device__ void leave() const {
    if (counter_ == nullptr || lane_index() != 0) return;
    __threadfence();
    if (atomicInc(&counter_->left, gridDim.x - 1) == gridDim.x - 1) {
      counter_->drawn[0] = counter_->drawn[1] = counter_->settled = 0;
    }
  }

 private:
  TicketCounter* counter_;
  int queue_ = 0;
  std::uint32_t next_;
  std::uint32_t given_;
};

/// Maps rising tickets to query tiles; one warp walks the batch, a lane for each of 32 sequences.
///
/// Within those 32, heavier sequences come first, so that the grid finishes on small items, and
/// equals keep their order in memory. Within a sequence the tiles of one part are neighbours, so
/// that they find its keys and values in L2. A `Tiling` gives a sequence's number of `tiles` and
/// `parts`, and its `weight`, which is under 2^27. It may ask that the last few parts go `abreast`,
/// tile by tile, so that their long tiles all start early and the grid ends on short ones.
class TileSchedule {
 public:
  __device__ static TileSchedule start() {
    TileSchedule schedule{};
    schedule.group_ = -kWarpSize;
    return schedule;
  }

  /// False when the ticket is past the last tile.
  template <class Tiling>
  __device__ bool find(const BatchSpans& batch, const Tiling& tiling, std::uint32_t ticket,
                       QueryTile& tile) {
    if (ticket >= group_end_) {
      std::uint32_t group_begin = 0;
      do {
        group_ += kWarpSize;
        if (group_ >= batch.size) return false;
        read_lengths(batch);
        group_begin = group_end_;
        group_end_ += warp_sum(items(tiling));
      } while (ticket >= group_end_);
      first_ticket_ = group_begin + items_ahead(tiling, min(batch.size - group_, kWarpSize));
    }
    const int owner = __ffs(__ballot_sync(kWholeWarp, ticket - first_ticket_ < items(tiling))) - 1;
    if (owner < 0) return false;  // Garbage lengths have overflowed the count.
    const auto of_owner = [owner](auto value) { return __shfl_sync(kWholeWarp, value, owner); };
    tile.sequence = group_ + owner;
    tile.queries = {of_owner(queries_.start), of_owner(queries_.length)};
    tile.keys = {of_owner(keys_.start), of_owner(keys_.length)};
    const std::uint32_t item = ticket - of_owner(first_ticket_);
    const std::uint32_t tiles = tiling.tiles(tile.queries);
    std::uint32_t part = item / tiles;
    std::uint32_t place = item % tiles;
    if constexpr (requires { tiling.abreast(tile); }) {
      const std::uint32_t abreast = tiling.abreast(tile);
      if (abreast > 1) {
        const std::uint32_t first = tiling.parts(tile.queries, tile.keys) - abreast;
        if (part >= first) {
          place = (item - first * tiles) / abreast;
          part = first + (item - first * tiles) % abreast;
        }
      }
    }
    tile.part = static_cast<int>(part);
    // Last first: under a causal mask a sequence's last rows have the most keys.
    tile.index = static_cast<int>(tiles - 1 - place);
    return true;
  }

 private:
  template <class Tiling>
  __device__ std::uint32_t items(const Tiling& tiling) const {
    return static_cast<std::uint32_t>(tiling.tiles(queries_)) * tiling.parts(queries_, keys_);
  }

  __device__ void read_lengths(const BatchSpans& batch) {
    const int sequence = group_ + lane_index();
    queries_ = keys_ = {0, 0};
    if (sequence < batch.size) {
      queries_ = batch.queries.span(sequence);
      keys_ = batch.keys.span(sequence);
    }
    __syncwarp();
  }

  /// The items of those sequences in the group that come before this lane's.
  template <class Tiling>
  __device__ std::uint32_t items_ahead(const Tiling& tiling, int members) const {
    const std::uint32_t rank = static_cast<std::uint32_t>(tiling.weight(keys_)) * kWarpSize +
                               (kWarpSize - 1 - lane_index());
    const std::uint32_t own = items(tiling);
    std::uint32_t ahead = 0;
#pragma unroll 4
    for (int other = 0; other < members; ++other) {
      const std::uint32_t theirs = __shfl_sync(kWholeWarp, own, other);
      if (__shfl_sync(kWholeWarp, rank, other) > rank) ahead += theirs;
    }
    return ahead;
  }

  // No initialisers, so that a kernel short of registers can keep this in shared memory.
  int group_;  // The first of the 32 sequences in hand.
  std::uint32_t group_end_;
  std::uint32_t first_ticket_;  // This and the spans are of this lane's sequence.
  Span queries_;
  Span keys_;
};

}  // namespace regard::gpu
