#include <algorithm>

#include "backends/cudnn/slots.cuh"
#include "gpu/host/runtime.hpp"

namespace regard::cudnn {
namespace {

/// This thread's place among those that share a job.
struct Share {
  std::int64_t rank;
  std::int64_t count;
};

__device__ void clear_rows(const Results& results, int sequence, int begin, int end, Share share) {
  const std::int64_t token_chunks = std::int64_t{results.heads} * results.chunks;
  for (std::int64_t i = share.rank; i < (end - begin) * token_chunks; i += share.count) {
    const auto chunk = static_cast<int>(i % token_chunks);
    results.clear(sequence, begin + i / token_chunks, chunk / results.chunks,
                  chunk % results.chunks);
  }
}

__device__ void describe(const Preparation& job, int index, int sequence, const Slot& slot) {
#pragma unroll
  for (int operand = 0; operand < kOperands; ++operand) {
    const Placement place = job.placements[operand];
    const int start = operand == kKeys || operand == kValues ? slot.keys.start : slot.queries.start;
    job.arrays.offsets[operand][index] =
        sequence * place.sequence_stride + start * place.token_stride;
  }
  if (index < job.slot_count) {
    job.arrays.query_lengths[index] = slot.queries.length;
    job.arrays.key_lengths[index] = slot.keys.length;
  }
}

/// A column of blocks for each slot, and one more for the offsets' last entry.
__global__ void __launch_bounds__(kBlockThreads) prepare(const Preparation job) {
  const Slots& slots = job.slots;
  const auto index = static_cast<int>(blockIdx.x);
  const Share column{blockIdx.y * kBlockThreads + threadIdx.x, gridDim.y * kBlockThreads};
  const int tokens = slots.queries.tokens;
  const bool packed = slots.queries.offsets.data != nullptr;
  const int used = packed ? slots.queries.offsets.clamped(slots.sequences, tokens) : tokens;

  if (index < slots.sequences) {
    const Slot slot = slots[index];
    const gpu::Span owned = packed ? slots.queries.span(index) : gpu::Span{0, tokens};
    if (column.rank == 0) describe(job, index, index, slot);
    clear_rows(job.results, index, owned.start, slot.queries.start, column);
    clear_rows(job.results, index, slot.queries.start + slot.queries.length,
               owned.start + owned.length, column);
  } else if (column.rank == 0) {
    describe(job, index, slots.sequences - 1, {{tokens, 0}, {slots.keys.tokens, 0}, 0, 0});
  }
  clear_rows(job.results, 0, used, tokens,
             {index * column.count + column.rank, gridDim.x * column.count});
}

}  // namespace

void launch_prepare(const Preparation& preparation, int cores, cudaStream_t stream) {
  const int columns = preparation.slot_count + 1;
  const dim3 grid(columns, std::max(2 * cores / columns, 1));
  prepare<<<grid, kBlockThreads, 0, stream>>>(preparation);
  gpu::check_cuda(cudaGetLastError(), "launching the kernel that fills cuDNN's slots");
}

}  // namespace regard::cudnn
