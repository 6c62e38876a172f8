#include <cub/block/block_scan.cuh>

#include "backends/cuda/passes.cuh"
#include "backends/cuda/prefix.cuh"
#include "device/runtime.hpp"

namespace regard::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWords = 4096;
constexpr int kKeysPerPass = 32 * kWords;

/// A block marks one token's keys in a bitmap and reads them back in order, so the result does not
/// depend on which thread came first.
__global__ void key_lists_kernel(const __grid_constant__ Params params, Array indices, int* lists) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ typename Scan::TempStorage scratch;
  __shared__ unsigned bitmap[kWords];
  const int thread = static_cast<int>(threadIdx.x);
  const int sequence = static_cast<int>(blockIdx.x);
  const Span queries = params.batch.queries.span(sequence);
  const int keys = params.batch.keys.span(sequence).length;

  for (int query = static_cast<int>(blockIdx.y); query < queries.length; query += gridDim.y) {
    const int token = queries.start + query;
    const int position = keys - queries.length + query;
    const KeyRange seen = seen_with_prefixes(params, sequence, position, position, keys);
    int* list = lists + params.flat_token(sequence, token) * params.list_length;
    int listed = 0;
    for (int first = seen.begin; first < seen.end; first += kKeysPerPass) {
      const int count = min(seen.end - first, kKeysPerPass);
      const int words = ceil_div(count, 32);
      for (int word = thread; word < words; word += kThreads) bitmap[word] = 0;
      __syncthreads();
      for (int n = thread; n < params.list_length; n += kThreads) {
        const std::int64_t key = indices.index(indices.at(sequence, token, n));
        if (key >= first && key < first + count)
          atomicOr(&bitmap[(key - first) / 32], 1U << (key - first) % 32);
      }
      __syncthreads();
      for (int word = thread; word - thread < words; word += kThreads) {
        unsigned bits = word < words ? bitmap[word] : 0;
        int place = 0;
        int total = 0;
        Scan(scratch).ExclusiveSum(__popc(bits), place, total);
        for (; bits != 0; bits &= bits - 1)
          list[listed + place++] = first + 32 * word + __ffs(bits) - 1;
        listed += total;
        __syncthreads();
      }
    }
    for (int n = listed + thread; n < params.list_length; n += kThreads) list[n] = -1;
  }
}

}  // namespace

void launch_key_lists(const Params& params, const TensorView& indices, int* lists,
                      cudaStream_t stream) {
  key_lists_kernel<<<device::grid_size(params.batch.size, params.mean_queries()), kThreads, 0,
                     stream>>>(params, Array::of(indices), lists);
  device::check_cuda(cudaGetLastError(), "launching the key lists kernel");
}

}  // namespace regard::cuda
