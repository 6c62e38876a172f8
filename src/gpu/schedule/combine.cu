#include "gpu/schedule/combine.cuh"

#include <algorithm>

#include "gpu/host/runtime.hpp"
#include "gpu/schedule/joining.cuh"

namespace regard::gpu {
namespace {

/// So small, and with no shared memory, that a block fits on an SM beside the attention kernel's.
constexpr int kWarps = 4;
constexpr int kRegisters = 64;

__global__ void __maxnreg__(kRegisters) combine_kernel(const __grid_constant__ Combine params) {
  const int sequence = static_cast<int>(blockIdx.x);
  admit_later_grids();
  const Span queries = params.batch.queries.span(sequence);
  wait_for_earlier_grids();
  if (queries.length == 0) return;
  const auto split = SplitSequence::read(params.partials, sequence, queries);
  const unsigned tasks = split.tasks(params);
  for (unsigned task = blockIdx.y * kWarps + threadIdx.x / kWarpSize; task < tasks;
       task += gridDim.y * kWarps) {
    split.join(params, task, [] {});
  }
}

}  // namespace

bool load_combine() { return load_small_kernel(reinterpret_cast<const void*>(combine_kernel)); }

void launch_combine(const Combine& params, cudaStream_t stream, bool overlap) {
  // A small batch gets a warp for each narrow slice; a large one, about as many as a GPU holds.
  constexpr std::int64_t kFewBlocks = 256;
  constexpr std::int64_t kManyBlocks = 1024;
  const std::int64_t sequences = params.batch.size;
  const std::int64_t values =
      std::int64_t{params.batch.mean_queries()} * params.heads * params.partials.pitch;
  const std::int64_t narrow = values / (kWarps * 32);
  const std::int64_t wide = values / (kWarps * 256);
  const std::int64_t each =
      std::max(std::min(narrow, kFewBlocks / sequences),
               std::min(wide, std::max(kManyBlocks / sequences, std::int64_t{4})));
  launch_kernel(reinterpret_cast<const void*>(combine_kernel), params,
                {grid_size(sequences, each), kWarps * kWarpSize, 0, stream, overlap},
                "launching the combine kernel");
}

}  // namespace regard::gpu
