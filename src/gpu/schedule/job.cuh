// A problem, and how the host has laid it over a grid.
#pragma once

#include "gpu/attention/problem.cuh"
#include "gpu/schedule/schedule.cuh"
#include "gpu/schedule/tickets.cuh"

namespace regard::gpu {

struct Job : Problem {
  TicketCounter* counter;
  Schedule schedule;
  int blocks;  // Unlike `gridDim.x`, ptxas reads this again rather than spill it.
  unsigned multiprocessors;
  int head_parts;     // Items side by side over the heads.
  int parts;          // Those, times the slices of the values.
  Divisor each_slot;  // The same, to divide by.
  int key_alignment;  // A power of two, on which key tiles should begin.
  int fixed_splits;   // If not 0, the step is so small that the host has scheduled it.
  int table_lines;    // That are prefetched, from the start of each row of the block table.
  bool paired;        // The two blocks of a cluster work on one tile of twice the rows.
  bool joins;         // The kernel joins its own partial results.
  bool batch_invariant;

  template <Tile kTile>
  __device__ bool prepared() const {
    return kTile.scheduled && schedule.summary != nullptr;
  }

  /// Called by every thread, before the kernel ahead has finished, for what a block reads first.
  template <Tile kTile>
  __device__ void prefetch() const {
    if constexpr (kTile.scheduled) prefetch_table();
    if (!prepared<kTile>()) return batch.prefetch();
    if (threadIdx.x != 0) return;
    prefetch_to_l2(schedule.summary);
    // The slots are fewer than the tickets, so this covers those of several waves.
    const unsigned slot = min(2 * blockIdx.x, schedule.most_slots - 1U);
    if constexpr (kTile.resolved) {
      prefetch_to_l2(schedule.works + min(blockIdx.x, slot));
    } else {
      prefetch_to_l2(schedule.slots + slot);
    }
    batch.queries.prefetch(batch.size - 1);
  }

  /// A short step waits for its block table before it can ask for its first key.
  __device__ void prefetch_table() const {
    if (table_lines == 0) return;
    const unsigned line = threadIdx.x * blocks + blockIdx.x;
    const unsigned sequence = line / table_lines;
    if (sequence < batch.size)
      prefetch_to_l2(pages.table.at(sequence) + line % table_lines * kLineBytes);
  }
};

/// The block's place among those that share items.
template <Tile kTile>
struct Team {
  int paired;
  unsigned blocks_in_grid;

  __device__ explicit Team(const Job& job)
      : paired(kTile.can_pair && job.paired), blocks_in_grid(job.blocks) {}

  __device__ int blocks() const { return 1 + paired; }
  __device__ int rank() const { return static_cast<int>(blockIdx.x) & paired; }
  __device__ int rows() const { return kTile.rows << paired; }
  __device__ unsigned index() const { return blockIdx.x >> paired; }
  __device__ unsigned count() const { return blocks_in_grid >> paired; }
};

}  // namespace regard::gpu
