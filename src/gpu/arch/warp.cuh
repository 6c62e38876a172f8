// A warp's lanes, and the values that they exchange.
#pragma once

#include <cstdint>

namespace regard::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xffffffffU;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

/// For code outside a kernel's hot loop: what is computed from these cannot be hoisted and kept in
/// registers throughout.
__device__ inline int lane_index_here() {
  unsigned lane = 0;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return static_cast<int>(lane % kWarpSize);
}

template <class T>
__device__ T from_lane(T own, int lane) {
  return __shfl_sync(kWholeWarp, own, lane);
}

template <class T>
__device__ T* from_lane(T* own, int lane) {
  return reinterpret_cast<T*>(from_lane(reinterpret_cast<std::uint64_t>(own), lane));
}

/// Tells the compiler that all lanes hold this value, so that it may use the uniform datapath.
__device__ inline int warp_uniform(int value) { return from_lane(value, 0); }

/// The first lane for which `holds` is true, or -1.
__device__ inline int first_lane(bool holds) { return __ffs(__ballot_sync(kWholeWarp, holds)) - 1; }

/// Over each run of `kLanes` neighbours, which all get the result.
template <int kLanes = kWarpSize, class T, class Join>
__device__ T warp_reduce(T value, Join join) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2)
    value = join(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
}

__device__ inline std::uint32_t warp_sum(std::uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kWholeWarp, value);
#else
  return warp_reduce(value, [](std::uint32_t a, std::uint32_t b) { return a + b; });
#endif
}

__device__ inline int warp_max(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kWholeWarp, value);
#else
  return warp_reduce(value, [](int a, int b) { return max(a, b); });
#endif
}

/// The sum over this lane and those before it.
template <class T>
__device__ T warp_running_sum(T value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T before = __shfl_up_sync(kWholeWarp, value, step);
    if (lane_index() >= step) value += before;
  }
  return value;
}

}  // namespace regard::gpu
