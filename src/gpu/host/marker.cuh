// The marks of a request's key tiles: whether they pay, their size, and their making.
#pragma once

#include "gpu/host/runtime.hpp"
#include "gpu/schedule/job.cuh"

namespace regard::gpu {

/// Without their memory. They have no `count` if the kernel should visit every tile.
TileMarks plan_marks(const Request& request, const Tile& tile, const Job& job);

Kernel marking_kernel();

/// Fills the marks of a job that has its workspace.
void make_marks(const Batch& batch, const Tile& tile, const Job& job, cudaStream_t stream,
                bool overlap);

}  // namespace regard::gpu
