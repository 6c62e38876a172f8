// A ring of shared-memory stages, filled by the copy engine and drained by warps. From SM 9.0.
#pragma once

#include <cstdint>

#include "gpu/arch/sm90.cuh"

namespace regard::gpu {

/// Lives in shared memory. Each side counts the tiles that it has handled, and that count, its
/// `step`, gives the stage and the barrier's phase.
template <int kStages>
class Pipeline {
 public:
  __device__ static int stage(std::uint32_t step) { return static_cast<int>(step % kStages); }

  __device__ void init(int consumer_warps, int producer_warps = 1) {
    for (int i = 0; i < kStages; ++i) {
      ptx::mbarrier_init(&full_[i], producer_warps);
      ptx::mbarrier_init(&empty_[i], consumer_warps);
    }
  }

  // The producer's side.

  /// A new barrier counts the phase before its first as complete, so the first lap never waits.
  __device__ void wait_empty(std::uint32_t step) { wait(&empty_[stage(step)], lap(step) ^ 1U); }

  __device__ Mbarrier* full(std::uint32_t step) { return &full_[stage(step)]; }

  /// Called by one thread. Returns the barrier that the copies of `bytes` must complete on.
  __device__ Mbarrier* expect(std::uint32_t step, int bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, full(step),
                                   bytes);
    return full(step);
  }

  /// Both of those, called by a whole warp.
  __device__ Mbarrier* acquire(std::uint32_t step, int bytes) {
    wait_empty(step);
    if (elect_one()) expect(step, bytes);
    return full(step);
  }

  /// For a stage that a whole warp fills itself, with stores or with `copy_async`.
  __device__ void publish(std::uint32_t step) {
    __syncwarp();
    if (elect_one()) ptx::mbarrier_arrive(full(step));
  }

  __device__ void publish_copies(std::uint32_t step) {
    mbarrier_track_copies(full(step));
    publish(step);
  }

  // The consumers' side, called by whole warps.

  __device__ void wait_full(std::uint32_t step) { wait(full(step), lap(step)); }

  __device__ void release(std::uint32_t step) {
    if (elect_one()) ptx::mbarrier_arrive(&empty_[stage(step)]);
  }

  /// Tells the producers in the first `blocks` of the cluster.
  __device__ void release_to(int blocks, std::uint32_t step) {
    mbarrier_arrive_in_blocks(&empty_[stage(step)], blocks);
  }

 private:
  __device__ static std::uint32_t lap(std::uint32_t step) { return step / kStages % 2; }

  __device__ static void wait(Mbarrier* barrier, std::uint32_t parity) {
    while (!ptx::mbarrier_try_wait_parity(barrier, parity)) {
    }
  }

  Mbarrier full_[kStages];
  Mbarrier empty_[kStages];
};

}  // namespace regard::gpu
