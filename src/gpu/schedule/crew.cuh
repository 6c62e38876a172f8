// The threads of one block, working together over a list of any length.
#pragma once

#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "gpu/arch/warp.cuh"

namespace regard::gpu {

/// All of its threads make each call, which returns once they can see one another's writes.
/// Results do not depend on which thread comes first.
class Crew {
 public:
  static constexpr int kThreads = 1024;

  using Count = unsigned long long;

  template <class Visit>
  __device__ static void for_each(int size, Visit visit) {
    any(size, [&](int index) {
      visit(index);
      return false;
    });
  }

  /// It asks about every index.
  template <class Holds>
  __device__ static bool any(int size, Holds holds) {
    bool found = false;
#pragma unroll 1
    for (int index = thread(); index < size; index += kThreads) found |= holds(index);
    return __syncthreads_or(found) != 0;
  }

  /// A whole warp makes each visit.
  template <class Visit>
  __device__ static void for_each_by_warp(int size, Visit visit) {
#pragma unroll 1
    for (int index = thread() / kWarpSize; index < size; index += kThreads / kWarpSize)
      visit(index);
    __syncthreads();
  }

  /// Calls `use(index, before)` with the sum of the counts before that index, and returns them all.
  template <class CountOf, class Use>
  __device__ static Count running_sums(int size, CountOf count_of, Use use) {
    Count sum = 0;
#pragma unroll 1
    for (int first = 0; first < size; first += kThreads) {
      const int index = first + thread();
      Count before = 0;
      Count all = 0;
      Scan(scratch()).ExclusiveSum(index < size ? Count{count_of(index)} : 0, before, all);
      if (index < size) use(index, sum + before);
      sum += all;
      __syncthreads();
    }
    return sum;
  }

  template <class CountOf>
  __device__ static Count sum(int size, CountOf count_of) {
    return running_sums(size, count_of, [](int /*index*/, Count /*before*/) {});
  }

  /// Of values that are not negative.
  template <class ValueOf>
  __device__ static int largest(int size, ValueOf value_of) {
    __shared__ int of_warps[kWarpSize];
    int own = 0;
    for_each(size, [&](int index) { own = max(own, value_of(index)); });
    own = warp_max(own);
    if (lane_index() == 0) of_warps[thread() / kWarpSize] = own;
    __syncthreads();
    return warp_max(of_warps[lane_index()]);
  }

  /// Fills `keys` in rising order, by a bitonic network, since CUB's sorts have a fixed size.
  template <class KeyOf>
  __device__ static void sort(Count* keys, int size, KeyOf key_of) {
    for_each(size, [&](int index) { keys[index] = key_of(index); });
#pragma unroll 1
    for (int half = 1; half < size; half *= 2) {
      // The first pass mirrors, so all comparisons point one way and missing keys can stay last.
#pragma unroll 1
      for (int apart = half; apart > 0; apart /= 2) {
        for_each(size, [&](int low) {
          const int high = low ^ (apart == half ? 2 * half - 1 : apart);
          if (high < low || high >= size) return;
          const Count first = keys[low];
          const Count second = keys[high];
          if (second < first) keys[low] = second, keys[high] = first;
        });
      }
    }
  }

 private:
  using Scan = cub::BlockScan<Count, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }

  __device__ static Scan::TempStorage& scratch() {
    __shared__ Scan::TempStorage storage;
    return storage;
  }
};

}  // namespace regard::gpu
