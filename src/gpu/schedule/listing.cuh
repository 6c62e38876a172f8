// The kernel that makes `indices` into lists of keys.
#pragma once

#include <cub/block/block_scan.cuh>

#include "gpu/attention/problem.cuh"

namespace regard::gpu {

struct Listing {
  KeyLists lists;
  BatchSpans batch;
  Visibility visibility;
  Array indices;
};

/// A block marks one token's keys in a bitmap and reads them back in order, so the result does not
/// depend on which thread came first.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    listing_kernel(const __grid_constant__ Listing listing) {
  constexpr int kWords = 8192;
  constexpr int kKeysPerPass = 32 * kWords;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scratch;
  __shared__ unsigned bitmap[kWords];
  admit_later_grids();
  wait_for_earlier_grids();
  const auto& [lists, batch, visibility, indices] = listing;
  const int thread = static_cast<int>(threadIdx.x);
  const int sequence = static_cast<int>(blockIdx.x);
  const Span queries = batch.queries.span(sequence);
  const int keys = batch.keys.span(sequence).length;

  for (int query = static_cast<int>(blockIdx.y); query < queries.length; query += gridDim.y) {
    const int token = queries.start + query;
    const int position = keys - queries.length + query;
    const KeyRange seen = visibility.seen_by_any(sequence, position, position, keys);
    const std::int64_t flat_token = batch.queries.flat_token(sequence, token);
    int* list = lists.of(flat_token);
    int listed = 0;
    for (int first = seen.begin; first < seen.end; first += kKeysPerPass) {
      const int count = min(seen.end - first, kKeysPerPass);
      const int share = ceil_div(count, 32 * kThreads);  // Words that each thread reads back.
      for (int word = 0; word < share; ++word) bitmap[word * kThreads + thread] = 0;
      __syncthreads();
#pragma unroll 4
      for (int n = thread; n < lists.length; n += kThreads) {
        const std::int64_t key = indices.index(indices.at(sequence, token, n));
        if (key >= first && key < first + count) {
          const auto bit = static_cast<unsigned>(key - first);
          atomicOr(&bitmap[bit / 32], 1U << bit % 32);
        }
      }
      __syncthreads();
      int own = 0;
      for (int word = thread * share; word < (thread + 1) * share; ++word)
        own += __popc(bitmap[word]);
      int place = 0;
      int total = 0;
      Scan(scratch).ExclusiveSum(own, place, total);
      for (int word = thread * share; word < (thread + 1) * share; ++word) {
        for (unsigned bits = bitmap[word]; bits != 0; bits &= bits - 1)
          list[listed + place++] = first + 32 * word + __ffs(bits) - 1;
      }
      listed += total;
      __syncthreads();
    }
    for (int n = listed + thread; n < lists.length; n += kThreads) list[n] = -1;
    if (thread == 0) lists.counts[flat_token] = listed;
  }
}

}  // namespace regard::gpu
