// The counters that persistent grids draw their tickets from.
#pragma once

#include <cuda_runtime_api.h>

#include "gpu/host/context.hpp"
#include "gpu/schedule/tickets.cuh"

namespace regard::gpu {

/// A counter in the current context that only launches in this stream's order use: one for each
/// stream, and one for each stream within each graph capture, since a graph may be replayed
/// anywhere. So a plan needs no workspace and may run on many streams at once. Null once the
/// context's pool is spent.
TicketCounter* ticket_counter(const Context& context, cudaStream_t stream);

}  // namespace regard::gpu
