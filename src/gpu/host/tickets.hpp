// The counters that persistent grids draw their work from.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace regard::gpu {

/// Zero before and after each launch.
struct alignas(16) TicketCounter {
  unsigned drawn[2];  // A kernel may keep two queues.
  unsigned settled;   // Tickets of the first whose work is done, if the kernel counts them.
  unsigned left;      // Blocks that have no more use for the counter.
};

/// A counter on the current device that only launches in this stream's order use: one for each
/// stream, and one for each stream within each graph capture, since a graph may be replayed
/// anywhere. So a plan needs no workspace and may run on many streams at once. Null once the
/// device's pool is spent.
TicketCounter* ticket_counter(int device, cudaStream_t stream);

/// Throws `Declined` if a launch's items could overflow their 32-bit tickets.
void require_countable(std::int64_t items);

}  // namespace regard::gpu
