// The threads of one block, working together over a list of any length.
#pragma once

#include <cstdint>
#include <cub/block/block_reduce.cuh>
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
      const auto [before, all] = scan(index < size ? Count{count_of(index)} : 0);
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

  /// Joins `value_of(index)` over the list with `Value::operator+`, for which `Value{}` is nothing.
  template <class Value, class ValueOf>
  __device__ static Value reduce(int size, ValueOf value_of) {
    using Reduce = cub::BlockReduce<Value, kThreads>;
    __shared__ typename Reduce::TempStorage storage;
    __shared__ Value all;
    Value own{};
    for_each(size, [&](int index) { own = own + value_of(index); });
    own = Reduce(storage).Reduce(own, [](Value a, Value b) { return a + b; }, min(size, kThreads));
    if (thread() == 0) all = own;
    __syncthreads();
    return all;
  }

  /// Fills `keys`, which must all differ, in rising order.
  template <class KeyOf>
  __device__ static void sort(Count* keys, int size, KeyOf key_of) {
    for_each(size, [&](int index) { keys[index] = key_of(index); });
    sort_in_place(keys, size);
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }

  // The kernel runs once a step, from cold caches, so what it repeats is not inlined.

  /// The sums of the counts before this thread's, and of all.
  __device__ __noinline__ static ulonglong2 scan(Count own) {
    using Scan = cub::BlockScan<Count, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    ulonglong2 sums{};
    Scan(storage).ExclusiveSum(own, sums.x, sums.y);
    return sums;
  }

  /// CUB's sorts have a fixed size. Of a few keys, each counts those below it; more go through a
  /// bitonic network.
  __device__ __noinline__ static void sort_in_place(Count* keys, int size) {
    constexpr int kFew = 384;
    if (size <= kFew) {
      const Count own = keys[min(thread(), size - 1)];
      int place = 0;
#pragma unroll 8
      for (int other = 0; other < (thread() < size ? size : 0); ++other) place += keys[other] < own;
      __syncthreads();
      for_each(size, [&](int /*index*/) { keys[place] = own; });
      return;
    }
#pragma unroll 1
    for (int half = 1; half < size; half *= 2) {
      // The first pass mirrors, so all comparisons point one way and missing keys can stay last.
#pragma unroll 1
      for (int apart = half; apart > 0; apart /= 2) {
        for_each((size + apart) / 2, [&](int pair) {
          const int low = 2 * pair - (pair & (apart - 1));
          const int high = low ^ (apart == half ? 2 * half - 1 : apart);
          if (high >= size) return;
          const Count first = keys[low];
          const Count second = keys[high];
          if (second < first) keys[low] = second, keys[high] = first;
        });
      }
    }
  }
};

}  // namespace regard::gpu
