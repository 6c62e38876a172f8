// Joining split keys at the end of a decoding kernel, which saves the host and the GPU a launch.
#pragma once

#include "backends/hopper/params.cuh"
#include "gpu/arch/pipeline.cuh"
#include "gpu/arch/wgmma.cuh"
#include "gpu/schedule/joining.cuh"

namespace regard::hopper {

/// Called by the four consumer warps of every block, while the scheduler settles their tickets.
/// The tasks of all sequences are dealt round the grid's warps.
__device__ inline void join_splits(const Params& params, gpu::Pipeline<1>& grid_done, int warp) {
  gpu::barrier_sync(kBlockDone, gpu::kWarpgroupSize + kWarpSize);
  const unsigned warps = gridDim.x * (gpu::kWarpgroupSize / kWarpSize);
  unsigned task = warp * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (int first = 0; first < params.batch.size; first += kWarpSize) {
    const int sequence = min(first + lane_index(), params.batch.size - 1);
    const Span queries = params.batch.queries.span(sequence);
    const auto own = gpu::SplitSequence::read(params.partials, sequence, queries);
    const unsigned tasks = sequence == first + lane_index() ? own.tasks(params) : 0;
    const unsigned through = gpu::warp_running_sum(tasks);
    const unsigned all = __shfl_sync(kWholeWarp, through, kWarpSize - 1);
#pragma unroll 1
    for (; task < all; task += warps) {
      const int owner = __ffs(__ballot_sync(kWholeWarp, task < through)) - 1;
      own.of_lane(owner).join(params, task - __shfl_sync(kWholeWarp, through - tasks, owner),
                              [&] { grid_done.wait_full(0); });
    }
    task -= all;
  }
}

}  // namespace regard::hopper
