// Masks. cuDNN takes only an additive one of the declared lengths, and none beside a causal band.
//
// Its softmax overflows on huge terms, so it never meets one. A row whose largest term is far from
// 0 is shifted by that term, which changes only its log-sum-exp; and a term that is still huge
// has no weight, so it becomes -inf.
#include <cfloat>

#include "backends/cudnn/slots.cuh"
#include "gpu/host/runtime.hpp"

namespace regard::cudnn {
namespace {

using gpu::kWarpSize;

constexpr int kBlockWarps = kBlockThreads / kWarpSize;
/// cuDNN reads whole tiles of the bias; none is wider than this.
constexpr int kWidestTile = 256;

/// A row is shifted if its largest term is this far from 0. Any term within half of that from the
/// largest is then within a factor of 2 of it, so their difference is exact in the mask's dtype.
constexpr float kShiftedFrom = 1024;
/// A term this far below its row's largest has no weight.
constexpr float kWeightlessFrom = 0x1p24F;
/// From here on, floats lie 64 or more apart, and adding an ordinary score changes none.
constexpr float kAbsorbsFrom = 0x1p29F;

__device__ float additive(const gpu::Array& mask, const std::byte* element) {
  if (mask.dtype == DType::boolean) return *element != std::byte{0} ? 0 : -INFINITY;
  if (mask.dtype != DType::float64) return mask.real(element);
  // A finite term hides nothing, so it must stay finite.
  const double term = *reinterpret_cast<const double*>(element);
  return static_cast<float>(isfinite(term) ? fmin(fmax(term, -double{FLT_MAX}), double{FLT_MAX})
                                           : term);
}

/// A warp for each row of the bias.
__global__ void __launch_bounds__(kBlockThreads) write_bias(const Slots slots, const Masking job) {
  const std::int64_t row = std::int64_t{blockIdx.x} * kBlockWarps + threadIdx.x / kWarpSize;
  if (row >= job.rows()) return;
  const int lane = gpu::lane_index();
  const auto query = static_cast<int>(row % job.queries);
  const auto head = static_cast<int>(row / job.queries % job.heads);
  const auto sequence = static_cast<int>(row / job.queries / job.heads);
  const Slot slot = slots[sequence];
  if (query >= slot.queries.length) return;

  const int keys = slot.keys.length;
  const gpu::KeyRange seen = slots.band.seen_by(keys - slot.queries.length + query, keys);
  const int width = min((keys + kWidestTile - 1) / kWidestTile * kWidestTile, job.keys);
  // Returns the row's largest term. NaN counts as 0, so that it reaches the result.
  const auto write_shifted_by = [&](float shift) {
    float largest = -INFINITY;
    for (int key = lane; key < width; key += kWarpSize) {
      float term = -INFINITY;
      if (key >= seen.begin && key < seen.end) {
        term = additive(job.mask, job.mask.at(sequence, head, slot.skipped_queries + query,
                                              slot.skipped_keys + key));
      }
      largest = fmaxf(largest, isnan(term) ? 0 : term);
      term -= shift;
      job.bias.store(job.bias.at(sequence, head, query, key),
                     term < -kWeightlessFrom ? -INFINITY : term);
    }
    for (int step = kWarpSize / 2; step != 0; step /= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(gpu::kWholeWarp, largest, step));
    }
    return largest;
  };
  const float largest = write_shifted_by(0);
  const float shift = fabsf(largest) < kShiftedFrom ? 0 : largest;
  if (shift != 0 && shift != -INFINITY) write_shifted_by(shift);
  if (lane == 0) job.shifts[row] = shift;
}

/// A thread for each chunk of a sequence's queries; a row of blocks for each sequence.
__global__ void __launch_bounds__(kBlockThreads)
    copy_queries(const Slots slots, const Masking job, const QueryCopy copy) {
  const auto sequence = static_cast<int>(blockIdx.y);
  const gpu::Span queries = slots[sequence].queries;
  const std::int64_t items = std::int64_t{queries.length} * copy.heads * copy.chunks;
  for (std::int64_t item = std::int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; item < items;
       item += std::int64_t{gridDim.x} * kBlockThreads) {
    const auto chunk = static_cast<int>(item % copy.chunks);
    const auto head = static_cast<int>(item / copy.chunks % copy.heads);
    const auto query = static_cast<int>(item / copy.chunks / copy.heads);
    const auto in = [&](const gpu::Array& array) -> uint4& {
      return reinterpret_cast<uint4*>(array.at(sequence, queries.start + query, head))[chunk];
    };
    const bool absorbed = fabsf(job.shift_of(sequence, head, query)) >= kAbsorbsFrom;
    in(copy.to) = absorbed ? uint4{} : in(copy.from);
  }
}

/// A thread for each head of each query; a row of blocks for each sequence.
__global__ void __launch_bounds__(kBlockThreads)
    finish_masked_rows(const Slots slots, const Masking job, const Results results) {
  const auto sequence = static_cast<int>(blockIdx.y);
  const std::int64_t item = std::int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  const auto head = static_cast<int>(item % results.heads);
  const auto query = static_cast<int>(item / results.heads);
  const Slot slot = slots[sequence];
  if (query >= slot.queries.length) return;
  const int token = slot.queries.start + query;
  const float shift = job.shift_of(sequence, head, query);
  if (shift == -INFINITY) {
    for (int chunk = 0; chunk < results.chunks; ++chunk)
      results.clear(sequence, token, head, chunk);
  } else if (shift != 0 && results.lse) {
    *reinterpret_cast<float*>(results.lse.at(sequence, token, head)) += shift;
  }
}

dim3 grid_over_rows(const Slots& slots, std::int64_t threads_for_a_query) {
  const std::int64_t threads = slots.max_queries * threads_for_a_query;
  return gpu::grid_size((threads + kBlockThreads - 1) / kBlockThreads, slots.sequences);
}

}  // namespace

void launch_write_bias(const Slots& slots, const Masking& masking, cudaStream_t stream) {
  const dim3 blocks = gpu::grid_size((masking.rows() + kBlockWarps - 1) / kBlockWarps);
  write_bias<<<blocks, kBlockThreads, 0, stream>>>(slots, masking);
  gpu::check_cuda(cudaGetLastError(), "launching the kernel that writes cuDNN's bias");
}

void launch_copy_queries(const Slots& slots, const Masking& masking, const QueryCopy& copy,
                         cudaStream_t stream) {
  constexpr int kChunksForAThread = 4;
  const int threads = (copy.heads * copy.chunks + kChunksForAThread - 1) / kChunksForAThread;
  copy_queries<<<grid_over_rows(slots, threads), kBlockThreads, 0, stream>>>(slots, masking, copy);
  gpu::check_cuda(cudaGetLastError(), "launching the kernel that copies cuDNN's queries");
}

void launch_finish_masked_rows(const Slots& slots, const Masking& masking, const Results& results,
                               cudaStream_t stream) {
  const dim3 grid = grid_over_rows(slots, results.heads);
  finish_masked_rows<<<grid, kBlockThreads, 0, stream>>>(slots, masking, results);
  gpu::check_cuda(cudaGetLastError(), "launching the kernel that finishes masked rows");
}

}  // namespace regard::cudnn
