// The PTX instructions with which the blocks of a cluster reach each other, from SM 9.0. A grid
// launched without clusters has one block in each.
#pragma once

#include <cstdint>

#include "gpu/arch/ptx.cuh"

namespace regard::gpu {

/// The same place in the shared memory of the cluster's block `rank`.
__device__ inline SharedAddress in_block(SharedAddress own, int rank) {
  SharedAddress address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(own), "r"(rank));
  return address;
}

/// Waits for every thread of the cluster that has not exited.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// Called by a whole warp: one arrival in each of the cluster's first `blocks`.
__device__ inline void mbarrier_arrive_in_blocks(SharedAddress barrier, int blocks) {
  asm volatile(
      "{.reg .pred own; .reg .b32 there; setp.lt.s32 own, %1, %2;\n"
      "mapa.shared::cluster.u32 there, %0, %1;\n"
      "@own mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(barrier),
      "r"(lane_index()), "r"(blocks)
      : "memory");
}

/// Called by a whole warp. Copies up to 32 words to their place in block `rank`, as the one
/// arrival that `barrier` awaits there.
__device__ inline void send_to_block(int rank, const std::uint32_t* words, int count,
                                     SharedAddress barrier) {
  const int lane = lane_index_here();
  barrier = in_block(barrier, rank);
  if (lane == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(4 * count)
                 : "memory");
  }
  if (lane < count) {
    const std::uint32_t* own = words + lane;
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                     in_block(shared_address(own), rank)),
                 "r"(*own), "r"(barrier)
                 : "memory");
  }
  __syncwarp();
}

/// Like `tma_load`, but one read of L2 fills the same place in both blocks of a pair, and counts
/// on the barrier of each.
__device__ inline void tma_load_for_pair(SharedAddress to, const CUtensorMap& map,
                                         TensorCoordinates at, SharedAddress barrier,
                                         std::uint64_t policy) {
  static constexpr std::uint16_t kBoth = 0b11;
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7, %8;" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(at.x0), "r"(at.x1), "r"(at.x2), "r"(at.x3), "h"(kBoth),
      "l"(policy)
      : "memory");
}

}  // namespace regard::gpu
