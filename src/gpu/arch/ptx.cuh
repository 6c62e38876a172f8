// One named function for each PTX instruction that the kernels use. Shared memory is addressed
// by its 32-bit offset, which keeps addresses in uniform registers.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace regard::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xffffffffU;

using SharedAddress = std::uint32_t;

__device__ inline SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

/// For code outside a kernel's hot loop: what is computed from it cannot be hoisted and kept in
/// registers throughout.
__device__ inline int lane_index_here() {
  unsigned lane = 0;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return static_cast<int>(lane % kWarpSize);
}

/// Tells the compiler that all lanes hold this value, so that it may use the uniform datapath.
__device__ inline int warp_uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

template <class T>
__device__ T* from_lane(T* address, int lane) {
  return reinterpret_cast<T*>(
      __shfl_sync(kWholeWarp, reinterpret_cast<std::uint64_t>(address), lane));
}

/// The column of a tensor-core accumulator's element, counted from the lane's first.
constexpr int column(int element) { return 8 * (element / 4) + element % 2; }

__device__ inline std::uint32_t warp_sum(std::uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kWholeWarp, value);
#else
  for (int step = kWarpSize / 2; step > 0; step /= 2)
    value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
#endif
}

/// The sum over this lane and those before it.
__device__ inline std::uint32_t warp_running_sum(std::uint32_t value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const std::uint32_t before = __shfl_up_sync(kWholeWarp, value, step);
    if (lane_index() >= step) value += before;
  }
  return value;
}

/// True in one lane of a converged warp, the same one each time.
__device__ inline bool elect_one() {
  std::uint32_t elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Copies a word to shared memory in the background, and leaves its sector in L1.
__device__ inline void copy_word_through_l1(SharedAddress to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from));
}

/// Adds, after all that this thread has written or seen written.
__device__ inline void add_releasing(unsigned* address, unsigned value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

/// Reads 16 bytes as they are at one moment, before all that this thread reads later.
__device__ inline ulonglong2 load_acquiring(const void* address) {
  ulonglong2 halves;
  asm volatile("{.reg .b128 all; ld.acquire.gpu.global.b128 all, [%2]; mov.b128 {%0, %1}, all;}"
               : "=l"(halves.x), "=l"(halves.y)
               : "l"(address)
               : "memory");
  return halves;
}

// Arithmetic.

__device__ inline float exp2_approx(float x) {
  float y = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Rounds two numbers to `Element` and packs them, the first in the low half.
template <class Element>
__device__ inline std::uint32_t pack(float low, float high) {
  std::uint32_t pair = 0;
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Element, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
#else
  if constexpr (std::is_same_v<Element, __half>) {
    pair = __half_as_ushort(low) | __half_as_ushort(high) << 16U;
  } else {
    pair = __bfloat16_as_ushort(low) | __bfloat16_as_ushort(high) << 16U;
  }
#endif
  return pair;
}

// Tensor cores and asynchronous copies, from SM 8.0.

/// d[16 × 8] += a[16 × 16] b[16 × 8], over a warp; `d` has four elements and `a` four registers.
template <class Element>
__device__ inline void mma(float* d, const std::uint32_t* a, std::uint32_t b0, std::uint32_t b1) {
  if constexpr (std::is_same_v<Element, __half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

/// Loads four 8 × 8 matrices of 16-bit elements; lane `8 * m + r` names row r of matrix m.
__device__ inline void load_matrices(std::uint32_t (&m)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row));
}

__device__ inline void load_matrices_transposed(std::uint32_t (&m)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row));
}

/// Starts copying 16 bytes, or if not `real`, writing zeros without reading `from`.
__device__ inline void copy_async(SharedAddress to, const void* from, bool real) {
  asm volatile(
      "{.reg .pred ignore; setp.eq.b32 ignore, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, ignore;}" ::"r"(to),
      "l"(from), "r"(static_cast<int>(real)));
}

/// Likewise, but reads only the first `bytes`, from 0 to 16.
__device__ inline void copy_async_part(SharedAddress to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(bytes));
}

__device__ inline void copy_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Barriers in shared memory.

__device__ inline void mbarrier_init(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void mbarrier_arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void mbarrier_arrive_expecting(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// The barrier's phase will also wait for the copies that this thread has started.
__device__ inline void mbarrier_track_copies(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Returns once the phase of this parity is complete.
__device__ inline void mbarrier_wait(SharedAddress barrier, std::uint32_t parity) {
  asm volatile(
      "{.reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Named barriers; 0 belongs to __syncthreads.

__device__ inline void barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ inline void barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// The tensor copy engine (TMA).

struct TensorCoordinates {
  int x0, x1, x2, x3;
};

/// Both the address and `bytes` are multiples of 16.
__device__ inline void prefetch_run_to_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

__device__ inline void tma_prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void tma_load(SharedAddress to, const CUtensorMap& map, TensorCoordinates at,
                                SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(at.x0), "r"(at.x1), "r"(at.x2), "r"(at.x3)
      : "memory");
}

/// How L2 should keep what a load brings: `once` lets it go first.
__device__ inline std::uint64_t cache_policy(bool once) {
  std::uint64_t first = 0;
  std::uint64_t normal = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return once ? first : normal;
}

__device__ inline void tma_load(SharedAddress to, const CUtensorMap& map, TensorCoordinates at,
                                SharedAddress barrier, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(at.x0), "r"(at.x1), "r"(at.x2), "r"(at.x3), "l"(policy)
      : "memory");
}

__device__ inline void tma_store(const CUtensorMap& map, TensorCoordinates at, SharedAddress from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
          from),
      "l"(&map), "r"(at.x0), "r"(at.x1), "r"(at.x2), "r"(at.x3)
      : "memory");
}

__device__ inline void tma_store_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// Returns once this thread's stores have read their shared memory.
__device__ inline void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Makes this thread's writes to shared memory visible to the copy engine and the tensor cores.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Stores 8 × 8 matrices of 16-bit elements; lane `8 * m + r` names row r of matrix m.
__device__ inline void store_matrices(SharedAddress row, std::uint32_t a, std::uint32_t b) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(a), "r"(b)
               : "memory");
}

__device__ inline void store_matrices(SharedAddress row, std::uint32_t a, std::uint32_t b,
                                      std::uint32_t c, std::uint32_t d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

// Moving registers between the warpgroups of a block.

template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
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
