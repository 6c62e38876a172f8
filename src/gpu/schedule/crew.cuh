// The threads of one block, working together over a list of any length.
#pragma once

#include <cstdint>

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
      const auto [before, all] = scan(index < size ? Count{count_of(index)} : 0, size - first);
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

  /// Joins `value_of(index)` over the list. `Value{}` is nothing, `+` joins two, and `of_warp` a
  /// warp's.
  template <class Value, class ValueOf>
  __device__ static Value reduce(int size, ValueOf value_of) {
    __shared__ Value of_warps[kWarpSize];
    __shared__ Value all;
    Value own{};
    for_each(size, [&](int index) { own = own + value_of(index); });
#pragma unroll 1
    for (int round = 0; round < 2; ++round) {
      if (warp() * kWarpSize < (round == 0 ? size : 1)) {
        own = own.of_warp();
        if (lane_index() == 0) (round == 0 ? of_warps[warp()] : all) = own;
      }
      __syncthreads();
      if (warp() == 0) own = lane_index() * kWarpSize < size ? of_warps[lane_index()] : Value{};
    }
    return all;
  }

  struct Least {
    float value;
    int warp;  // The first that has it.
  };

  /// Each warp brings a value that is not negative, and the same in all its lanes.
  __device__ static Least least(float own) {
    __shared__ float of_warps[kWarpSize];
    __syncthreads();
    if (lane_index() == 0) of_warps[warp()] = own;
    __syncthreads();
    const int theirs = __float_as_int(of_warps[lane_index()]);
    const int bits = -warp_max(-theirs);
    return {__int_as_float(bits), first_lane(theirs == bits)};
  }

  __device__ static int warp() { return thread() / kWarpSize; }

  /// Whether two of the values that are not 0 are equal. `table` has two words for each.
  template <class ValueOf>
  __device__ static bool any_repeats(Count* table, int size, ValueOf value_of) {
    constexpr Count kScatter = 0x9e3779b97f4a7c15;
    for_each(2 * size, [&](int index) { table[index] = 0; });
    return any(size, [&](int index) {
      const Count value = value_of(index);
      unsigned place = __umulhi(value * kScatter >> 32U, 2 * size);
      Count found = 0;
      while (value != 0 && (found = atomicCAS(&table[place], 0, value)) != 0 && found != value)
        place = place + 1 == 2 * size ? 0 : place + 1;
      return found != 0;
    });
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

  /// The sums of the counts before this thread's, and of all. Only the first `size` threads have
  /// any, or get the first sum. CUB's scan would keep every warp busy.
  __device__ __noinline__ static ulonglong2 scan(Count own, int size) {
    __shared__ Count of_warps[kWarpSize];
    const bool busy = warp() * kWarpSize < size;
    const Count through = busy ? warp_running_sum(own) : 0;
    if (lane_index() == kWarpSize - 1) of_warps[warp()] = through;
    __syncthreads();
    if (warp() == 0) of_warps[lane_index()] = warp_running_sum(of_warps[lane_index()]);
    __syncthreads();
    return {through - own + (warp() == 0 ? 0 : of_warps[warp() - 1]), of_warps[kWarpSize - 1]};
  }

  /// CUB's sorts have a fixed size. Of a few keys, each counts those below it; more go through a
  /// bitonic network.
  __device__ __noinline__ static void sort_in_place(Count* keys, int size) {
    constexpr int kWays = 4;  // Threads that count for one key.
    if (size * kWays <= kThreads) {
      const int index = thread() / kWays;
      const Count own = keys[min(index, size - 1)];
      int place = 0;
#pragma unroll 8
      for (int other = thread() % kWays; other < (index < size ? size : 0); other += kWays)
        place += keys[other] < own;
      place = warp_reduce<kWays>(place, [](int a, int b) { return a + b; });
      __syncthreads();
      if (index < size) keys[place] = own;
      __syncthreads();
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
