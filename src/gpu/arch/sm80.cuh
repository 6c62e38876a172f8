// Tensor cores and asynchronous copies, from SM 8.0.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/arch/math.cuh"
#include "gpu/arch/memory.cuh"

namespace regard::gpu {

/// d[16 × 8] += a[16 × 16] b[16 × 8], over a warp; `d` has four elements and `a` four registers.
template <class Element>
__device__ inline void mma(float* d, const std::uint32_t* a, std::uint32_t b0, std::uint32_t b1) {
#define REGARD_MMA(TYPE)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, __half>) {
    REGARD_MMA("f16");
  } else {
    REGARD_MMA("bf16");
  }
}

/// Likewise, with a[16 × 8] and b[8 × 8] in float32, of which the leading 19 bits are read.
__device__ inline void mma_tf32(float* d, const std::uint32_t* a, std::uint32_t b0,
                                std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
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

/// The same, with a policy for L2.
__device__ inline void copy_async(SharedAddress to, const void* from, bool real,
                                  std::uint64_t policy) {
  asm volatile(
      "{.reg .pred ignore; setp.eq.b32 ignore, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, ignore, %3;}" ::"r"(to),
      "l"(from), "r"(static_cast<int>(real)), "l"(policy));
}

/// Likewise, but reads only the first `bytes`, from 0 to 16.
__device__ inline void copy_async_part(SharedAddress to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(bytes));
}

/// Copies a word to shared memory in the background, and leaves its sector in L1.
__device__ inline void copy_word_through_l1(SharedAddress to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from));
}

/// Makes one group of the copies that this thread has started since the last.
__device__ inline void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Returns once at most `kPending` groups have yet to land.
template <int kPending>
__device__ void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline void copy_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace regard::gpu
