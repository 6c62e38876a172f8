// Barriers in shared memory, the tensor copy engine (TMA) and clusters, from SM 9.0. What is
// written in assembly is missing from CUDA 12.8's `cuda::ptx`, as cache policies are.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

#include "gpu/arch/memory.cuh"
#include "gpu/arch/warp.cuh"

namespace regard::gpu {

namespace ptx = ::cuda::ptx;

/// True in one lane of a converged warp, the same one each time.
__device__ inline bool elect_one() {
  std::uint32_t elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// Moves registers between the warpgroups of a block.
template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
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

/// Makes this thread's writes to shared memory visible to the copy engine and the tensor cores.
__device__ inline void fence_async_proxy() { ptx::fence_proxy_async(ptx::space_shared); }

using Mbarrier = std::uint64_t;

/// The barrier's phase will also wait for the copies that this thread has started.
__device__ inline void mbarrier_track_copies(Mbarrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// The copy engine.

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
                                Mbarrier* barrier) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, __cvta_shared_to_generic(to),
                            &map, {at.x0, at.x1, at.x2, at.x3}, barrier);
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
                                Mbarrier* barrier, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
      "l"(&map), "r"(shared_address(barrier)), "r"(at.x0), "r"(at.x1), "r"(at.x2), "r"(at.x3),
      "l"(policy)
      : "memory");
}

/// One read of L2 fills the same place in both blocks of a pair, and counts on the barrier of each.
__device__ inline void tma_load_for_pair(SharedAddress to, const CUtensorMap& map,
                                         TensorCoordinates at, Mbarrier* barrier,
                                         std::uint64_t policy) {
  static constexpr std::uint16_t kBoth = 0b11;
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7, %8;" ::"r"(to),
      "l"(&map), "r"(shared_address(barrier)), "r"(at.x0), "r"(at.x1), "r"(at.x2), "r"(at.x3),
      "h"(kBoth), "l"(policy)
      : "memory");
}

__device__ inline void tma_store(const CUtensorMap& map, TensorCoordinates at, const void* from) {
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map,
                            {at.x0, at.x1, at.x2, at.x3}, from);
  ptx::cp_async_bulk_commit_group();
}

/// Returns once this thread's stores have read their shared memory.
__device__ inline void tma_store_wait_read() {
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
}

// Clusters. A grid launched without them has one block in each.

/// The same place in the shared memory of the cluster's block `rank`.
template <class T>
__device__ T* in_block(T* own, int rank) {
  return static_cast<T*>(__cluster_map_shared_rank(own, rank));
}

/// Waits for every thread of the cluster that has not exited.
__device__ inline void cluster_sync() {
  ptx::barrier_cluster_arrive();
  ptx::barrier_cluster_wait();
}

/// Called by a whole warp: one arrival in each of the cluster's first `blocks`. The form in
/// `cuda::ptx` would add a fence over the whole cluster.
__device__ inline void mbarrier_arrive_in_blocks(Mbarrier* barrier, int blocks) {
  asm volatile(
      "{.reg .pred own; .reg .b32 there; setp.lt.s32 own, %1, %2;\n"
      "mapa.shared::cluster.u32 there, %0, %1;\n"
      "@own mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(shared_address(barrier)),
      "r"(lane_index()), "r"(blocks)
      : "memory");
}

/// Called by a whole warp. Copies up to 32 words to their place in block `rank`, as the one
/// arrival that `barrier` awaits there.
__device__ inline void send_to_block(int rank, std::uint32_t* words, int count, Mbarrier* barrier) {
  const int lane = lane_index_here();
  barrier = in_block(barrier, rank);
  if (lane == 0) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
        "r"(4 * count)
        : "memory");
  }
  if (lane < count) ptx::st_async(in_block(words + lane, rank), words[lane], barrier);
  __syncwarp();
}

}  // namespace regard::gpu
