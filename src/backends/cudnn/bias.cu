// Masks. cuDNN takes only an additive one of the declared lengths, and none beside a causal band.
#include "backends/cudnn/slots.cuh"
#include "gpu/host/runtime.hpp"

namespace regard::cudnn {
namespace {

using gpu::kWarpSize;

constexpr int kBlockWarps = kBlockThreads / kWarpSize;
/// cuDNN reads whole tiles of the bias; none is wider than this.
constexpr int kWidestTile = 256;

__device__ float additive(const gpu::Array& mask, const std::byte* element) {
  if (mask.dtype != DType::boolean) return mask.real(element);
  return *element != std::byte{0} ? 0 : -INFINITY;
}

/// A warp for each row of the bias.
__global__ void __launch_bounds__(kBlockThreads) write_bias(const Slots slots, const Masking job) {
  const std::int64_t row = std::int64_t{blockIdx.x} * kBlockWarps + threadIdx.x / kWarpSize;
  if (row >= job.rows()) return;
  const auto query = static_cast<int>(row % job.queries);
  const auto head = static_cast<int>(row / job.queries % job.heads);
  const auto sequence = static_cast<int>(row / job.queries / job.heads);
  const Slot slot = slots[sequence];
  if (query >= slot.queries.length) return;

  const int keys = slot.keys.length;
  const gpu::KeyRange seen = slots.band.seen_by(keys - slot.queries.length + query, keys);
  const int width = min((keys + kWidestTile - 1) / kWidestTile * kWidestTile, job.keys);
  bool sees_key = false;
  for (int key = gpu::lane_index(); key < width; key += kWarpSize) {
    float value = -INFINITY;
    if (key >= seen.begin && key < seen.end) {
      value = additive(job.mask, job.mask.at(sequence, head, slot.skipped_queries + query,
                                             slot.skipped_keys + key));
    }
    sees_key |= value != -INFINITY;
    job.bias.store(job.bias.at(sequence, head, query, key), value);
  }
  sees_key = __any_sync(gpu::kWholeWarp, sees_key);
  if (gpu::lane_index() == 0) job.sees_key[row] = sees_key;
}

/// A thread for each head of each query; a row of blocks for each sequence.
__global__ void __launch_bounds__(kBlockThreads)
    clear_masked_rows(const Slots slots, const Masking job, const Results results) {
  const auto sequence = static_cast<int>(blockIdx.y);
  const std::int64_t item = std::int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  const auto head = static_cast<int>(item % results.heads);
  const auto query = static_cast<int>(item / results.heads);
  const Slot slot = slots[sequence];
  if (query >= slot.queries.length) return;
  const std::int64_t plane = std::int64_t{sequence % job.sequences} * job.heads + head % job.heads;
  if (job.sees_key[plane * job.queries + query % job.queries]) return;
  for (int chunk = 0; chunk < results.chunks; ++chunk) {
    results.clear(sequence, slot.queries.start + query, head, chunk);
  }
}

}  // namespace

void launch_write_bias(const Slots& slots, const Masking& masking, cudaStream_t stream) {
  const dim3 blocks = gpu::grid_size((masking.rows() + kBlockWarps - 1) / kBlockWarps);
  write_bias<<<blocks, kBlockThreads, 0, stream>>>(slots, masking);
  gpu::check_cuda(cudaGetLastError(), "launching the kernel that writes cuDNN's bias");
}

void launch_clear_masked_rows(const Slots& slots, const Masking& masking, const Results& results,
                              cudaStream_t stream) {
  const std::int64_t items = std::int64_t{slots.max_queries} * results.heads;
  const dim3 grid = gpu::grid_size((items + kBlockThreads - 1) / kBlockThreads, slots.sequences);
  clear_masked_rows<<<grid, kBlockThreads, 0, stream>>>(slots, masking, results);
  gpu::check_cuda(cudaGetLastError(), "launching the kernel that clears masked rows");
}

}  // namespace regard::cudnn
