// Addresses, caches and ordering, on every GPU.
#pragma once

#include <cstdint>

namespace regard::gpu {

/// Shared memory is addressed by its 32-bit offset, which keeps addresses in uniform registers.
using SharedAddress = std::uint32_t;

__device__ inline SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

__device__ inline uint4 load_shared(SharedAddress address) {
  return *static_cast<const uint4*>(__cvta_shared_to_generic(address));
}

inline constexpr int kLineBytes = 128;

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Adds, after all that this thread has written or seen written.
__device__ inline void add_releasing(unsigned long long* address, unsigned long long value) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

/// Reads before all that this thread reads later.
__device__ inline unsigned long long load_acquiring(const unsigned long long* address) {
  unsigned long long value = 0;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

// Named barriers; 0 belongs to __syncthreads.

__device__ inline void barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ inline void barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Programmatic dependent launch, from SM 9.0. Earlier GPUs run one kernel after another.

/// Returns once the stream's earlier kernels have finished and their writes are visible.
__device__ inline void wait_for_earlier_grids() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the stream's next kernel set itself up, as far as its own wait.
__device__ inline void admit_later_grids() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace regard::gpu
